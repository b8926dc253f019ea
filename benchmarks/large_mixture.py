"""Times a mixture with less memory than it has weights. Usage: large_mixture.py FOLDER_IN_QSDKS_FORMAT

It needs Linux. For its last run it fills the machine's memory, so that the system cannot keep the files either.
"""

import json
import mmap
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil

PROMPT, TOKENS = 64, 48


def answer(folder: str, cap: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    import qsdk

    llm, times, tokens = qsdk.LLM(folder, speculative=None, quiet=True), [time.perf_counter()], list[int]()
    params = qsdk.SamplingParams(max_tokens=TOKENS, seed=1, ignore_eos=True)
    for delta in llm.stream({"prompt_token_ids": list(range(3, 3 + PROMPT))}, params):
        times.append(time.perf_counter())
        tokens += delta.token_ids
    print(json.dumps([times[1] - times[0], (TOKENS - 1) / (times[-1] - times[1]), tokens]))


def run(title: str, folder: str, cap: int) -> list[int]:
    first, rate, tokens = json.loads(subprocess.check_output([sys.executable, __file__, folder, str(cap)]))
    print(f"{title}: {first:.1f} s to the first token, then {rate:.1f} tokens/s", flush=True)
    return tokens


def main(folder: str) -> None:
    files = list(Path(folder).glob("*.safetensors"))
    half = sum(file.stat().st_size for file in files) // 2
    run("To read the files once", folder, resource.RLIM_INFINITY)
    answers = [run("No limit", folder, resource.RLIM_INFINITY), run(f"Its own memory capped at {half:,}", folder, half)]
    for file in files:
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with mmap.mmap(-1, psutil.virtual_memory().available - half, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        answers.append(run(f"The machine's free memory cut to {half:,}", folder, half))
    print("The tokens are", "the same" if answers == answers[:1] * 3 else "NOT the same")


if __name__ == "__main__":
    answer(sys.argv[1], int(sys.argv[2])) if sys.argv[2:] else main(sys.argv[1])
