"""Decoding speed while sampling, as a share of greedy decoding's: python benchmarks/sampling.py [MODEL]"""

import statistics
import sys
import time

import torch

import qsdk
from qsdk._integrations.transformers.sampling import generate_options

TOKENS, TEMPERATURE = 32, 0.8
name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = qsdk.load_pretrained(name, quantize=qsdk.QuantizationConfig("int4", skip=[], embeddings=True))
model.generation_config.top_p = 0.9
samplers = {
    "greedy": {"do_sample": False},
    "qsdk's commands": generate_options(model.generation_config, TEMPERATURE),
    "transformers": {"do_sample": True, "temperature": TEMPERATURE},
}


def seconds(options: dict[str, object]) -> float:
    start = time.perf_counter()
    model.generate(torch.arange(1, 5)[None], max_new_tokens=TOKENS, eos_token_id=None, **options)
    return time.perf_counter() - start


rounds = [{sampler: seconds(options) for sampler, options in samplers.items()} for _ in range(40)]
for sampler in samplers:
    share = statistics.median(times["greedy"] / times[sampler] for times in rounds)
    speed = TOKENS / statistics.median(times[sampler] for times in rounds)
    print(f"{sampler}: {speed:.0f} tokens a second, {share:.2f}")
