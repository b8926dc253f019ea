from pathlib import Path
from typing import Any

from qsdk._checkpoints.source import Checkpoint
from qsdk._errors import CheckpointError, InvalidValueError, describe, require, warn
from qsdk._integrations.transformers.gguf_tokenizer import read_tokenizer

TOKENIZER_FILES = (
    "tokenizer*", "vocab.*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template*",
)  # fmt: skip


def tokenizer_source(checkpoint: Checkpoint) -> str | Path:
    """A hub model's tokenizer was not downloaded with its weights, unless it is inside them."""
    if checkpoint.adapter and any(checkpoint.adapter.glob("tokenizer.*")):  # training may have added tokens
        return checkpoint.adapter
    return checkpoint.where if checkpoint.is_gguf or Path(checkpoint.name).exists() else checkpoint.name


def load_tokenizer(source: str | Path, remedy: str = "name one with --tokenizer") -> Any:
    """`source` is a folder, a hub id, or a file of weights, whose tokenizer is inside it or beside it."""
    transformers = require("transformers", "running a model")
    place, options = Path(source).expanduser() if str(source).startswith("~") else source, {}
    if Path(source).is_file():
        place = Path(source).parent
        if Path(source).suffix.lower() == ".gguf":
            options["gguf_file"] = Path(source).name
        elif not any(any(place.glob(pattern)) for pattern in TOKENIZER_FILES):
            raise CheckpointError(f"{place} has no tokenizer files; {remedy}")
    try:
        if options and (known := read_tokenizer(Path(source))) is not None:
            return known
        if options:
            warn(f"qsdk does not know the kind of tokenizer in {source}; transformers may split some texts wrongly")
        return transformers.AutoTokenizer.from_pretrained(str(place), trust_remote_code=False, **options)
    except Exception as error:
        cause = describe(error).partition("\n")[0]
        raise CheckpointError(f"cannot load a tokenizer from {source} ({cause}); {remedy}") from None


def opening_tokens(tokenizer: Any) -> list[int]:
    """What it puts before any text. Some models make no sense without it."""
    first = tokenizer("a").input_ids[:1]
    return first if first[0] in (tokenizer.bos_token_id, getattr(tokenizer, "cls_token_id", None)) else []


def check_known(model: Any, largest: int) -> None:
    """`largest` is the highest id that the tokenizer gave."""
    if largest >= (known := model.get_input_embeddings().num_embeddings):
        raise InvalidValueError(f"the tokenizer gives token {largest}, but the model has {known}; see --tokenizer")
