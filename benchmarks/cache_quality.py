"""What a smaller cache, and int8 activations, add to the KL divergence from the dense model.

python benchmarks/cache_quality.py TEXT_FILE [MODEL]
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

import qsdk
from qsdk._integrations.transformers.stock import decoder_of
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from qsdk._ops.decoder import bind_decoder
from qsdk.backend import BLOCK, Batch, Decoder, Limits, Span

LENGTH, SAMPLES = 512, 4
name = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokens = load_tokenizer(name)(Path(sys.argv[1]).read_text(encoding="utf-8"), verbose=False).input_ids
samples = [tokens[start : start + LENGTH] for start in range(0, SAMPLES * LENGTH, LENGTH)]


def scores(decoder: Decoder, cache: torch.dtype) -> Tensor:
    blocks = dict.fromkeys(decoder.windows, range(LENGTH // BLOCK))
    limits = Limits(1, LENGTH, LENGTH, dict.fromkeys(blocks, LENGTH // BLOCK), batch_invariant=True)
    runner = bind_decoder(decoder, cache, limits).runner
    return torch.cat([runner.run(Batch([Span(own, 0, blocks, LENGTH)])) for own in samples]).log_softmax(-1)


def divergence(true: Tensor, other: Tensor) -> float:
    return (true.exp() * (true - other)).sum(-1).mean().item()


dense = scores(decoder_of(qsdk.load_pretrained(name, torch.float32)), torch.float32)
model = qsdk.load_pretrained(name, torch.float32, quantize="int4")
exact = scores(decoder_of(model), torch.float32)
print(f"int4, float activations, a cache of float32: {divergence(dense, exact):.4f} from the dense model")
for bits, cache in ((0, torch.float16), (0, torch.int8), (6, torch.float16), (6, torch.int8)):
    own = scores(decoder_of(model, bits), cache)
    figures = f"{divergence(dense, own):.4f} from the dense model, and {divergence(exact, own):.5f} from the first"
    print(f"{'int8' if bits else 'float'} activations, a cache of {cache}: {figures}")
