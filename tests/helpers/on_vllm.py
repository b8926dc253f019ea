"""The real vLLM, on the CPU. ci/vllm_check builds its environment, and starts two ranks with torchrun."""

import contextlib
import gc
import os
import random

import torch
import vllm
from vllm.distributed import parallel_state
from vllm.model_executor.models import registry

import families
import qsdk
from support import SEED

RANKS = int(os.environ.get("WORLD_SIZE", "1"))
SHORT = bool(os.environ.get("QSDK_TEST_VLLM_SHORT"))
# Past Phi-3's first limit of length, vLLM would use its long rope for every position.
SMALL = {
    "dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 16, "max_num_seqs": 4, "max_logprobs": -1,
    "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.1, "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False},
    "language_model_only": True, "enable_prefix_caching": False,
}  # fmt: skip
LAYOUTS = {"one": {}} if RANKS == 1 else {
    "tensor": {"tensor_parallel_size": RANKS},
    "experts": {"tensor_parallel_size": RANKS, "enable_expert_parallel": True},
}  # fmt: skip
TOLERANCE = 2e-4  # of a log-probability. Both sides are float32, and add in their own orders.
FAMILIES = sorted({*families.FAMILIES, *families.TOWERS} - {"gemma4", "gemma4_unified"})  # ours lack their towers
AS_PUBLISHED = {"gpt_oss": {"swiglu_limit": 7.0}, "glm4_moe_lite": {"rope_interleave": True, "attention_bias": False}}
PROMPTS = [torch.randint(3, 32, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (12, 5)]

registry._run_in_subprocess = lambda inspect: inspect()  # it would import vLLM anew for each class of model
parallel_state.destroy_distributed_environment = lambda: None  # torchrun's ranks can meet only once


def some(cases, count):
    """All of them, or in the short form this commit's sample."""
    cases = list(cases)
    return random.Random(SEED + RANKS).sample(cases, min(count, len(cases))) if SHORT else cases


@contextlib.contextmanager
def engine(path, layout="one", **options):
    launcher = {"distributed_executor_backend": "external_launcher", "seed": 0} if RANKS > 1 else {}
    gc.freeze()  # an engine collects garbage nine times, which would be most of its start
    try:
        llm = vllm.LLM(str(path), **{"quantization": "qsdk", **SMALL, **LAYOUTS[layout], **launcher, **options})
        yield llm
        llm.llm_engine.engine_core.shutdown()
    finally:
        parallel_state.destroy_model_parallel()
        torch._dynamo.reset()


def model_of(llm):
    return llm.llm_engine.model_executor.driver_worker.get_model()


def difference(llm, model, **options):
    """The largest, over the whole vocabulary, for unequal prompts in one batch and for tokens decoded after them."""
    params = vllm.SamplingParams(
        max_tokens=3, temperature=0, prompt_logprobs=-1, logprobs=-1, detokenize=False, ignore_eos=True
    )
    worst = 0.0
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], params, use_tqdm=False, **options):
        (answer,) = result.outputs
        got = families.as_rows([*result.prompt_logprobs, *answer.logprobs])
        with torch.no_grad():
            expected = model(torch.tensor([[*result.prompt_token_ids, *answer.token_ids[:-1]]])).logits[0]
        assert got.shape == expected.shape
        worst = max(worst, (got - expected.float().log_softmax(-1)).abs().nan_to_num(torch.inf).max().item())
    return worst


def reference(path, **options):
    return qsdk.load_pretrained(path, torch.float32, **options)
