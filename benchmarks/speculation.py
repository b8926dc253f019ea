"""One answer's speed with speculation and without, beside llama.cpp's plain decoding. They take turns.

Usage: python benchmarks/speculation.py MODEL.gguf DRAFT [rounds]
"""

import functools
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch

import qsdk

TOKENS = 160
CODE = """def summarize(orders, rate):
    total = 0
    by_customer = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        amount += amount * rate
        total += amount
        name = order["customer"].strip().lower()
        by_customer[name] = by_customer.get(name, 0) + amount
    best = max(by_customer, key=by_customer.get) if by_customer else None
    average = total / len(by_customer) if by_customer else 0
    return {"total": round(total, 2), "average": round(average, 2), "best": best}
"""
EDITS = (
    "Rename the parameter `rate` to `tax_rate`.",
    "Add type hints to its parameters and its result.",
    'Change it so that it skips orders whose status is "refunded" too.',
)
TASKS = {
    "editing code": [f"```python\n{CODE}```\n\n{edit} Give the whole function, and nothing else." for edit in EDITS],
    "prose": [
        "Write a short story about a lighthouse keeper who finds a letter.",
        "Explain to a child why the seasons change.",
        "What caused the fall of the Roman Empire? Answer in a few paragraphs.",
    ],
}


def speed(tokens: Iterable[Any]) -> tuple[float, list[Any]]:
    """Tokens a second after the first, and the tokens."""
    times, seen = zip(*((time.perf_counter(), token) for token in tokens), strict=True)
    return (len(times) - 1) / (times[-1] - times[0]), list(seen)


@functools.cache
def llama(path: str, threads: int) -> Any:
    import llama_cpp

    return llama_cpp.Llama(path, n_ctx=2048, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)


def llama_speed(path: str, threads: int, prompt: list[int], count: int) -> float:
    return speed(itertools.islice(llama(path, threads).generate(prompt, temp=0), count))[0]


def one_turn(engines: dict[str, qsdk.LLM], question: str, peer: Any, model: str) -> dict[str, float]:
    messages, speeds, answers = [{"role": "user", "content": question}], {}, []
    for name, llm in engines.items():
        speeds[name], deltas = speed(llm.stream(messages, qsdk.SamplingParams(max_tokens=TOKENS, temperature=0)))
        answers.append([delta.token_ids for delta in deltas])
    if any(answer != answers[0] for answer in answers):
        sys.exit("speculation has changed an answer")
    prompt = engines["plain"].chat(messages, qsdk.SamplingParams(max_tokens=1))[0].prompt_token_ids
    return speeds | {"llama.cpp": peer.apply(llama_speed, (model, torch.get_num_threads(), prompt, len(deltas)))}


def main(model: str, draft: str, rounds: str = "3") -> None:
    ways = {"plain": None, "default": "auto", "with the draft": draft}
    engines = {name: qsdk.LLM(model, speculative=way) for name, way in ways.items()}
    with multiprocessing.get_context("spawn").Pool(1) as peer:
        for task, questions in TASKS.items():
            turns = [one_turn(engines, question, peer, model) for question in questions * int(rounds)]
            print(f"{task}: median tokens a second, and the median and range of each turn's ratio")
            for name in turns[0]:
                print(f"  {name:15} {statistics.median(turn[name] for turn in turns):6.1f}", end="")
                for base in ("plain", "llama.cpp"):
                    ratios = sorted(turn[name] / turn[base] for turn in turns)
                    print(f"   {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) of {base}", end="")
                print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
