"""Loads the model of `qsdk conformance --model`, in the worker's process."""

from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.reading import open_model
from qsdk._cli import options, quantizing
from qsdk._compat.transformers import context_length, is_causal
from qsdk._errors import CheckpointError, InvalidValueError
from qsdk._integrations.transformers.tokenizer import load_tokenizer, tokenizer_source
from qsdk._loading.pretrained import load_checkpoint

TEXT = (
    "The harbour froze early in 1893, and 47 boats spent the winter where they lay.\n"
    "def mean(values):\n    return sum(values) / len(values)  # Voilà!"
)
TOKENS = 40


def load(name: str, scheme: str | None, dtype: str | None, gguf_file: str | None) -> tuple[Any, Tensor]:
    """With the tokens to give it: those of a text or, for a model with no tokenizer, drawn ones."""
    checkpoint = open_model(name, gguf_file=gguf_file)
    config = quantizing.loading_options(checkpoint, scheme).get("quantize")
    model, _ = load_checkpoint(checkpoint, options.parse_dtype(dtype) if dtype else None, quantize=config)
    if not is_causal(model):
        raise InvalidValueError(f"{name} is a {type(model).__name__}, and --model takes a causal language model")
    known, count = model.get_input_embeddings().num_embeddings, min(TOKENS, context_length(model.config))
    try:
        words = load_tokenizer(tokenizer_source(checkpoint))(TEXT)["input_ids"]
    except CheckpointError:
        words = []
    drawn = torch.randint(known, (count,), generator=torch.Generator().manual_seed(0)).tolist()
    return model, torch.tensor([[*(word for word in words if word < known), *drawn][:count]])
