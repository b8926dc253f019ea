"""On `cpu` a request's logits have the same bits, however they were computed."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qsdk
from families import build, one_request
from qsdk._dispatch.registry import registry
from support import ISAS

pytestmark = pytest.mark.native
TEXT = torch.randint(3, 90, (330,), generator=torch.Generator().manual_seed(1)).tolist()
MODELS = [
    ("llama", "int4", torch.float32), ("llama", "nf4", torch.bfloat16), ("gemma2", "int8", torch.float16),
    ("mistral", "int6", torch.bfloat16), ("qwen2_moe", "int3", torch.float32), ("gpt_oss", "mxfp4", torch.bfloat16),
    ("phi3", "fp8", torch.float32), ("qwen3_5_text", "int4", torch.float32), ("gemma4_text", "int4", torch.bfloat16),
    ("qwen3_5_moe_text", "nf4", torch.bfloat16), ("deepseek_v3", "int5", torch.float16),
    ("olmo3", "int4", torch.float32),
]  # fmt: skip


@functools.cache
def model_of(family, scheme, dtype):
    torch.manual_seed(0)
    return qsdk.quantize_model(build(family, dtype, max_position_embeddings=512), scheme, quiet=True)


def answers(llm, prompts, seeds):
    params = [qsdk.SamplingParams(max_tokens=9, seed=seed, top_p=0.9, logprobs=-1) for seed in seeds]
    return llm.generate(prompts, params)


# Most share a start with the others, and some are past the first run of keys.
prompts = st.builds(
    lambda shared, own: TEXT[:shared] + own,
    st.sampled_from([0, 15, 16, 33, 70, 250, 300]),
    st.lists(st.integers(0, 95), min_size=1, max_size=20),
)


@pytest.mark.parametrize("isa", ISAS)
@settings(max_examples=20)
@given(
    kind=st.sampled_from(MODELS),
    texts=st.lists(prompts, min_size=2, max_size=20),
    activations=st.sampled_from(["auto", "float", "int8"]),
    cache=st.sampled_from(["auto", "float32", "int8"]),
    chunk=st.sampled_from([3, 16, 37, 512]),
    threads=st.sampled_from([1, 2, 5]),
    tight=st.booleans(),
)
def test_a_request_is_the_same_alone_and_batched_chunked_cached_or_preempted(
    isa, kind, texts, activations, cache, chunk, threads, tight
):
    options = {"activations": activations, "kv_cache_dtype": cache, "max_model_len": 336, "quiet": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry().find("cpu").backend, "isa", isa)
        alone = qsdk.LLM(model_of(*kind), enable_prefix_caching=False, **options)
        expected = [answers(alone, text, [seed])[0].outputs for seed, text in enumerate(texts[:3])]
        patch.setattr("qsdk_backends.cpu.calls.threads", lambda: threads)
        memory = one_request(alone) if tight else None
        llm = qsdk.LLM(model_of(*kind), max_num_batched_tokens=chunk, kv_cache_memory=memory, **options)
        for _ in range(2):
            assert [result.outputs for result in answers(llm, texts, range(len(texts)))[:3]] == expected


def test_a_recurrent_state_is_the_same_from_a_snapshot_and_after_preemption():
    model, texts = model_of("qwen3_5_text", "int4", torch.float32), [TEXT[:32] + [token] * 15 for token in range(8)]
    expected = answers(qsdk.LLM(model, max_num_seqs=1, enable_prefix_caching=False), texts, range(8))
    llm = qsdk.LLM(model, max_num_batched_tokens=20)
    llm._service.engine.stepper.scheduler.cache._pools[0].assured = 7
    llm._service.engine.stepper.scheduler.cache._spare = 0
    results = answers(llm, texts, range(8))
    assert [result.outputs for result in results] == [result.outputs for result in expected]
    assert llm._service.engine.stepper.scheduler.preemptions and results[-1].num_cached_tokens == 32


def test_those_ways_are_all_taken():
    texts = [TEXT[:32] + [token] * 15 for token in range(8)]
    expected = answers(qsdk.LLM(model_of(*MODELS[0]), max_num_seqs=1, enable_prefix_caching=False), texts, range(8))
    llm = qsdk.LLM(model_of(*MODELS[0]), kv_cache_memory=7 * 4096, max_num_batched_tokens=20)
    results = answers(llm, texts, range(8))
    assert [result.outputs for result in results] == [result.outputs for result in expected]
    assert llm._service.engine.stepper.scheduler.preemptions and results[-1].num_cached_tokens == 32
