"""Mixed, bad and abandoned requests to a server on loopback: python benchmarks/serving_soak.py MODEL [MINUTES]

It prints the server's memory each minute, and fails if an answer is lost or differs from the one that it got alone.
"""

import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from typing import Any

import openai
import psutil
from serving import client_of, questions, serving, streamed

CLIENTS = 12
TOOL: Any = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"on": {"type": "boolean"}}}}}
BAD: list[dict[str, Any]] = [
    {"messages": [{"role": "user", "content": "word " * 700_000}]},
    {"messages": [{"role": "user", "content": [1] * 400_000}]},
    {"messages": [{"role": "user", "content": "a" * 5_000_000}]},
    {"structured_outputs": {"regex": "("}},
    {"temperature": 9},
]


async def main(client: openai.AsyncOpenAI, server: psutil.Process, minutes: int) -> None:
    known = [(asked, await streamed(client, asked)) for asked in questions(8)]
    done, slowest = Counter[str](), [0.0]

    def ask(**options: Any) -> Any:
        return client.chat.completions.create(**{"model": "model", "messages": questions(1)[0], **options})

    async def answered(draws: random.Random) -> None:
        asked, text = draws.choice(known)
        assert await streamed(client, asked) == text

    async def structured(draws: random.Random) -> None:
        schema = {
            "name": "number",
            "schema": {"type": "integer", "minimum": 0, "maximum": (most := draws.randrange(9999))},
        }
        reply = await ask(response_format={"type": "json_schema", "json_schema": schema}, n=2, temperature=1)
        assert all(0 <= json.loads(choice.message.content) <= most for choice in reply.choices)

    async def called(_: random.Random) -> None:
        assert (
            (await ask(tools=[TOOL], tool_choice="required", parallel_tool_calls=False)).choices[0].message.tool_calls
        )

    async def scored(draws: random.Random) -> None:
        prompt = [draws.randrange(100, 9000) for _ in range(draws.randrange(2, 300))]
        reply: Any = await client.completions.create(model="model", prompt=prompt, echo=True, logprobs=1, max_tokens=1)
        assert len(reply.choices[0].logprobs.tokens) == len(prompt) + 1

    async def responded(_: random.Random) -> None:
        assert (await client.responses.create(model="model", input=questions(1)[0], max_output_tokens=9)).output

    async def abandoned(draws: random.Random) -> None:
        work = ask(stream=draws.random() < 0.5, max_tokens=4000, extra_body={"ignore_eos": True})
        with contextlib.suppress(asyncio.TimeoutError):
            async with await asyncio.wait_for(work, draws.random()) as stream:
                await anext(stream)

    async def refused(draws: random.Random) -> None:
        body, start = json.dumps({"messages": questions(1)[0]} | draws.choice(BAD)).encode(), time.perf_counter()
        try:
            await client.post("/chat/completions", content=body, cast_to=object)
        except openai.APIStatusError as error:
            assert error.status_code in (400, 413)
            slowest[0] = max(slowest[0], time.perf_counter() - start)
        else:
            raise AssertionError("a bad request was answered")

    async def calling(seed: int, until: float) -> None:
        draws = random.Random(seed)
        while time.monotonic() < until:
            await (kind := draws.choice((answered, structured, called, scored, responded, abandoned, refused)))(draws)
            done[kind.__name__] += 1

    for minute in range(1, minutes + 1):
        await asyncio.gather(*(calling(minute * CLIENTS + n, time.monotonic() + 60) for n in range(CLIENTS)))
        memory, files = server.memory_info().rss / 1e6, len(server.net_connections())
        print(f"minute {minute}: {done.total()} requests, {memory:.0f} MB, {files} connections", flush=True)
    print(f"{dict(done)}; the slowest refusal took {slowest[0]:.2f} s")


with serving(sys.argv[1]) as (address, process):
    asyncio.run(main(client_of(address), psutil.Process(process), int(sys.argv[2]) if sys.argv[2:] else 10))
