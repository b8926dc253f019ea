"""A whole Llama with random weights, dense and in each format. It prints a line of JSON for each.

The dense model runs through transformers, eagerly and in a graph. The packed one runs in qsdk's engine, and its
log-probabilities, of a prompt and of decoded tokens, are checked against the dense model of the same values.
"""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from setting import random_weight, selected, side_by_side
from torch import Tensor, nn

import qsdk
from qsdk._environment import new_graph

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
SHARED = {"num_key_value_heads": 8, "vocab_size": 128256}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
KINDS = ("int4", "q4_k_m", "gptq", "nf4")
PROMPT, STEPS, REQUESTS = 512, 16, 16
WRONG = 0.1  # a relative error in the logits that no rounding explains


def recipe_for(kind: str, name: str) -> str:
    """A Q4_K_M file has 6 bits in its head, and in about half of its v and down projections."""
    if kind != "q4_k_m":
        return kind
    wide = name == "lm_head" or (name.endswith(("v_proj", "down_proj")) and int(name.split(".")[2]) % 2 == 0)
    return "q6_k" if wide else "q4_k"


def build(shape: dict[str, int], kind: str, device: torch.device) -> tuple[Any, Any]:
    """A packed model, and the dense one with the same values."""
    with device:
        dense = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=torch.float16)
    layers = {}
    for name, layer in dense.eval().requires_grad_(False).named_modules():
        if isinstance(layer, nn.Linear):
            weight = random_weight(recipe_for(kind, name), layer.out_features, layer.in_features, device)
            layer.weight.copy_(qsdk.dequantize(weight, torch.float16))
            layers[id(layer)] = qsdk.nn.QuantizedLinear.from_qweight(weight)
    return copy.deepcopy(dense, layers), dense


def per_second(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(1 if device.type == "cpu" else STEPS):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return 1 / statistics.median(times)


@torch.no_grad()
def dense_speeds(model: Any, ids: Tensor) -> dict[str, float]:
    """Tokens a second."""
    device, token = ids.device, ids[:, :1]
    cache = transformers.StaticCache(config=model.config, max_cache_len=ids.shape[1] + 3 * STEPS)

    def step() -> Tensor:
        return model(token, None, None, cache).logits

    def prefill() -> None:
        cache.reset()
        model(ids, None, None, cache, logits_to_keep=1)

    prefill()
    step()
    speeds = {"prefill": ids.shape[1] * per_second(prefill, device), "decode": per_second(step, device)}
    if graph := new_graph(device):
        prefill()
        with torch.get_device_module(device).graph(graph):  # this fails if anything waits for the device
            step()
        speeds["decode in a graph"] = per_second(graph.replay, device)
    return {name: round(speed, 1) for name, speed in speeds.items()}


def engine_speeds(llm: qsdk.LLM, prompt: list[int], steps: int, requests: int) -> dict[str, float]:
    def seconds(prompts: list[list[int]], count: int) -> float:
        """Of its second time, when its kernels are compiled and its graphs captured."""
        for _ in range(1 + (steps > 2)):
            start = time.perf_counter()
            llm.generate(prompts, qsdk.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start

    speeds = {"prefill": len(prompt) / seconds([prompt], 1)}
    for name, count in (("decode", 1), (f"decode of {requests} requests", requests)):
        prompts = [prompt[:8]] * count
        speeds[name] = count * steps / max(seconds(prompts, 1 + steps) - seconds(prompts, 1), 1e-9)
    return {name: round(speed, 1) for name, speed in speeds.items()}


@torch.no_grad()
def errors_of(llm: qsdk.LLM, dense: Any, prompt: list[int]) -> list[float]:
    """For the prompt's last token, then for one that is decoded eagerly, and then for two from a graph."""
    params = qsdk.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=-1)
    (answer,) = llm.generate(prompt, params)[0].outputs
    got = torch.tensor([[place[token].logprob for token in range(len(place))] for place in answer.logprobs or ()])
    ids = torch.tensor([prompt + answer.token_ids[:-1]], device=dense.device)
    expected = dense(ids, logits_to_keep=4).logits[0].float().cpu()
    got, expected = (scores - scores.mean(1, keepdim=True) for scores in (got, expected))
    return ((got - expected).norm(dim=1) / expected.norm(dim=1)).tolist()


def run(kind: str, shape: dict[str, int], device: torch.device, prompt: int) -> Iterator[dict[str, Any]]:
    ids = torch.randint(shape["vocab_size"], (1, prompt), device=device)
    packed, dense = build(shape, kind, device)
    llm = qsdk.LLM(packed, enable_prefix_caching=False, speculative=None, max_model_len=prompt + 8 * STEPS, quiet=True)
    errors, sizes = errors_of(llm, dense, ids[0].tolist()), (2, 2) if device.type == "cpu" else (4 * STEPS, REQUESTS)
    right = all(error < WRONG for error in errors) and "one request at a time" not in repr(llm)
    speeds = {"qsdk": engine_speeds(llm, ids[0].tolist(), *sizes), "dense": dense_speeds(dense, ids)}
    yield {"format": kind, **shape, "right": right, "errors": errors, "engine": repr(llm), **speeds}


def compile_kernels(backend: str, emulate: bool, kind: str, shape: dict[str, int], prompt: int) -> None:
    """Two blocks have every kernel."""
    with selected(backend, emulate) as device:
        list(run(kind, {**shape, "num_hidden_layers": min(2, shape["num_hidden_layers"])}, device, prompt))


def main(backend: str, emulate: str = "") -> None:
    right = True
    with selected(backend, bool(emulate)) as device:
        roomy = not emulate and torch.get_device_module(device).get_device_properties(device).total_memory > 30e9
        shape, prompt = (TINY, 3) if emulate else ({**(LLAMA_8B if roomy else LLAMA_1B), **SHARED}, PROMPT)
        calls = [(backend, bool(emulate), kind, shape, prompt) for kind in KINDS]
        side_by_side(compile_kernels, calls[:1] if emulate else calls, len(KINDS) if roomy else 1)
        for kind in KINDS:
            for line in run(kind, shape, device, prompt):
                print(json.dumps(line), flush=True)
                right &= line["right"]
    sys.exit(0 if right else "a model's logits are wrong, or it did not run in the engine")


if __name__ == "__main__":
    main(*sys.argv[1:])
