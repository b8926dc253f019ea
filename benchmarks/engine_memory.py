"""The process's memory over 10,000 requests that all differ: python benchmarks/engine_memory.py MODEL [REQUESTS]"""

import random
import sys

import psutil

import qsdk

AT_ONCE, count = 50, int(sys.argv[2]) if sys.argv[2:] else 10_000
pick, process = random.Random(0), psutil.Process()
print(f"imported: {process.memory_info().rss / 1e6:.0f} MB")
llm = qsdk.LLM(sys.argv[1])
print(f"loaded: {process.memory_info().rss / 1e6:.0f} MB")
for done in range(AT_ONCE, count + 1, AT_ONCE):
    prompts = [[pick.randrange(3, 200) for _ in range(pick.randint(4, 28))] for _ in range(AT_ONCE)]
    llm.generate(prompts, qsdk.SamplingParams(max_tokens=2, top_k=40), use_tqdm=False)
    if done == AT_ONCE or done % (count // 10) == 0:
        print(f"{done} requests: {process.memory_info().rss / 1e6:.0f} MB", flush=True)
