"""Tokens a second through OpenAI's client, as a share of `LLM`'s: python benchmarks/serving.py MODEL

MODEL is already quantized. The two take turns, and each is timed from its first token to its last.
"""

import statistics
import subprocess
import sys
import time

import openai

import qsdk

TOKENS, ROUNDS, name = 200, 15, sys.argv[1]
MESSAGES: list = [{"role": "user", "content": "Tell a long story about a lighthouse."}]
llm = qsdk.LLM(name)
words = llm.get_tokenizer()


def generating(count: int) -> float:
    start = time.perf_counter()
    llm.chat(MESSAGES, qsdk.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
    return time.perf_counter() - start


def served(client: openai.OpenAI) -> float:
    never_ending = {str(words.eos_token_id): -100}
    chunks = client.chat.completions.create(
        model=name, messages=MESSAGES, max_tokens=TOKENS, temperature=0, logit_bias=never_ending, stream=True
    )
    times = [time.perf_counter() for chunk in chunks if chunk.choices[0].delta.content]
    return (TOKENS - 1) / (times[-1] - times[0])


command = [sys.executable, "-m", "qsdk", "serve", name, "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(line for line in server.stderr or () if line.startswith("Serving")).split()[-1]
        client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
        rounds = [(served(client), (TOKENS - 1) / (generating(TOKENS) - generating(1))) for _ in range(ROUNDS + 1)][1:]
    finally:
        server.terminate()
ours, plain = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
low, middle, high = statistics.quantiles(first / second for first, second in rounds)
print(f"served: {ours:.0f} tokens a second; LLM: {plain:.0f}; share {middle:.2f} (quartiles {low:.2f}, {high:.2f})")
