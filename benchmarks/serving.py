"""The server's speed through OpenAI's client: python benchmarks/serving.py MODEL

MODEL is already quantized, and holds 4,100 tokens. What is compared takes turns, and no prompt comes twice.
"""

import asyncio
import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import openai

import qsdk

TOKENS, ROUNDS, LONG = 128, 7, 4000
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
PEOPLE = {
    "type": "json_schema",
    "json_schema": {"name": "people", "schema": {"type": "array", "items": PERSON, "minItems": 50}},
}
numbers = itertools.count()
warnings.filterwarnings("ignore", "deprecated")  # the client says so of /v1/completions


@contextlib.contextmanager
def serving(name: str, *options: str) -> Iterator[tuple[str, int]]:
    """Its address and its process."""
    command = [sys.executable, "-m", "qsdk", "serve", name, "--port", "0", "--served-model-name", "model", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = iter(server.stderr or ())
            url = next(line for line in lines if line.startswith("Serving")).split()[-1]
            faults = (line for line in lines if " seconds=" not in line)
            threading.Thread(target=sys.stderr.writelines, args=(faults,), daemon=True).start()
            yield url, server.pid
        finally:
            server.terminate()


def client_of(url: str) -> openai.AsyncOpenAI:
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=url, api_key="none", http_client=direct, max_retries=0)


def questions(count: int) -> list[Any]:
    return [[{"role": "user", "content": f"{next(numbers)}. Tell of some people, in JSON."}] for _ in range(count)]


async def streamed(client: openai.AsyncOpenAI, messages: Any, **options: Any) -> str:
    free: dict[str, Any] = {} if options else {"extra_body": {"ignore_eos": True}}
    asked: dict[str, Any] = {
        "model": "model",
        "messages": messages,
        "max_tokens": TOKENS,
        "temperature": 0.7,
        "seed": 1,
    }
    chunks = [
        chunk.choices[0]
        async for chunk in await client.chat.completions.create(**asked, stream=True, **options, **free)
    ]
    assert chunks[-1].finish_reason == "length"
    return "".join(chunk.delta.content or "" for chunk in chunks)


async def timed(work: Awaitable[Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), await work
    return time.perf_counter() - start, result


async def report(words: str, measure: Callable[[], Awaitable[float]]) -> None:
    _, *values = [await measure() for _ in range(ROUNDS + 1)]
    print(f"{words}: {statistics.median(values):.3f} (from {min(values):.3f} to {max(values):.3f})", flush=True)


async def main(name: str, client: openai.AsyncOpenAI) -> None:
    llm = qsdk.LLM(name, quiet=True)
    params = llm.get_default_sampling_params()
    params.max_tokens, params.temperature, params.seed, params.ignore_eos = TOKENS, 0.7, 1, True

    async def share(count: int) -> float:
        asked = questions(count)
        theirs, texts = await timed(asyncio.gather(*(streamed(client, each) for each in asked)))
        ours, results = await timed(asyncio.to_thread(llm.chat, asked, params, use_tqdm=False))
        assert texts == [result.outputs[0].text for result in results]
        return ours / theirs

    async def with_schema(count: int) -> float:
        free, _ = await timed(asyncio.gather(*(streamed(client, each) for each in questions(count))))
        bound = (streamed(client, each, response_format=PEOPLE) for each in questions(count))
        return free / (await timed(asyncio.gather(*bound)))[0]

    async def worst_wait() -> float:
        prompt = [100 + next(numbers)] * LONG
        long = asyncio.create_task(timed(client.completions.create(model="model", prompt=prompt, max_tokens=1)))
        waits = []
        while not (await asyncio.wait([long], timeout=0.5))[0]:
            short = client.chat.completions.create(model="model", messages=questions(1)[0], max_tokens=1)
            waits.append((await timed(short))[0])
        return max(waits) / (long.result()[0])

    for count in (1, 16):
        await report(f"{count} streaming, as a share of LLM's speed", functools.partial(share, count))
        await report(f"{count} with a JSON schema, as a share of none", functools.partial(with_schema, count))
    await report(f"The longest wait for a first token, as a share of a prompt of {LONG:,} beside it", worst_wait)


if __name__ == "__main__":
    with serving(sys.argv[1]) as (address, _):
        asyncio.run(main(sys.argv[1], client_of(address)))
