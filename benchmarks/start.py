"""From a new process to a chat's first token, beside llama.cpp: python benchmarks/start.py MODEL.gguf [FOLDER]"""

import statistics
import subprocess
import sys
import time

ROUNDS = 7
ASKED = [{"role": "user", "content": "What is the capital of France?"}]
QSDK = f"""
import qsdk, sys
qsdk.LLM(sys.argv[1], quiet=True).chat({ASKED}, qsdk.SamplingParams(max_tokens=1))
"""
LLAMA = f"""
import llama_cpp, os, sys
threads = dict.fromkeys(("n_threads", "n_threads_batch"), len(os.sched_getaffinity(0)))
llama_cpp.Llama(sys.argv[1], flash_attn=True, verbose=False, **threads).create_chat_completion({ASKED}, max_tokens=1)
"""


def seconds(program: str, path: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", f"{program}\nprint(flush=True)", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            sys.exit("it gave no token")
        return time.perf_counter() - start


file, *folders = sys.argv[1:]
runs = {"import torch": ("import torch", ""), "llama.cpp": (LLAMA, file), "qsdk": (QSDK, file)}
runs |= {f"qsdk, {folder}": (QSDK, folder) for folder in folders}
rounds = [{name: seconds(*run) for name, run in runs.items()} for _ in range(ROUNDS)]
for name in runs:
    times = sorted(each[name] for each in rounds)
    print(f"{name}: {statistics.median(times):.2f} s ({times[0]:.2f} to {times[-1]:.2f})")
