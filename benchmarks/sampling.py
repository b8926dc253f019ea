"""Decoding speed while sampling, as a share of greedy decoding's: python benchmarks/sampling.py [MODEL]"""

import statistics
import sys
import time
from typing import Any

import qsdk

TOKENS = 32
name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = qsdk.LLM(name, quantize=qsdk.QuantizationConfig("int4", skip=[], embeddings=True), speculative=None)
samplers: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k 50 and top-p 0.9": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
    "no filter": {"temperature": 0.8},
}


def seconds(options: dict[str, Any]) -> float:
    start = time.perf_counter()
    llm.generate("Once upon a time", qsdk.SamplingParams(max_tokens=TOKENS, ignore_eos=True, **options))
    return time.perf_counter() - start


rounds = [{sampler: seconds(options) for sampler, options in samplers.items()} for _ in range(20)]
for sampler in samplers:
    share = statistics.median(times["greedy"] / times[sampler] for times in rounds)
    speed = TOKENS / statistics.median(times[sampler] for times in rounds)
    print(f"{sampler}: {speed:.0f} tokens a second, {share:.2f}")
