"""Each family's decoder against transformers' own model."""

import pytest
import torch
from safetensors.torch import load_file

import qsdk
import writers
from families import FAMILIES, GEMMA4_EXPERTS, IDS, TOWERS, as_rows, build, exact_llm, greedy, packed
from qsdk._engine import families
from samples import INDEX, error, sample
from support import ROOT, relative_error

tiny_models = pytest.importorskip("tiny_models").tiny_models
PROMPTS = [IDS[0].tolist(), IDS[1, :21].tolist(), IDS[2, :1].tolist()]  # the second passes Phi-3's short length


@torch.no_grad()
def assert_own_logits(model, tolerance=1e-4, **options):
    llm = exact_llm(model, max_num_batched_tokens=17, **options)
    assert "cache:" in repr(llm)  # and not "one request at a time"
    prompts = [[token % model.get_input_embeddings().num_embeddings for token in own] for own in PROMPTS]
    for result in llm.generate(prompts, greedy(logprobs=-1, prompt_logprobs=-1, ignore_eos=True)):
        prompt, (answer,) = result.prompt_token_ids, result.outputs
        rows = [model(torch.tensor([prompt])).logits[0, :-1]]
        rows += [model(torch.tensor([prompt + answer.token_ids[:count]])).logits[0, -1:] for count in range(6)]
        got = as_rows([*result.prompt_logprobs, *answer.logprobs])
        assert relative_error(got, torch.cat(rows).float().log_softmax(-1)) < tolerance


def test_every_family_is_tested():
    assert {*FAMILIES, *(f"{kind}_text" for kind in TOWERS)} == families.FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILIES | TOWERS)
def test_unequal_prompts_in_one_batch_get_the_models_own_logits(family, backend):
    assert_own_logits(packed(family))


def test_gemma_4_with_experts_and_its_keys_as_values_runs(backend):
    assert_own_logits(packed("gemma4_text", **GEMMA4_EXPERTS))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text", "deepseek_v3"])
def test_dense_experts_run(family, backend):
    assert_own_logits(build(family))


@pytest.mark.parametrize(
    "rule",
    [
        {"rope_type": "linear"}, {"rope_type": "dynamic"}, {"rope_type": "yarn"},
        {"rope_type": "yarn", "truncate": False, "beta_fast": 2, "mscale": 2.0, "mscale_all_dim": 0.5},
        {"rope_type": "yarn", "attention_factor": 0.7, "original_max_position_embeddings": 16},
        {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32},
    ],
    ids=lambda rule: rule["rope_type"],
)  # fmt: skip
def test_each_rope_rule_holds(rule):
    assert_own_logits(packed(rope_parameters={"factor": 4.0, **rule}, max_position_embeddings=64))


@pytest.mark.parametrize(
    "writer", [lambda n, k: writers.gptq(n, k, scattered=True), writers.bitsandbytes, writers.vptq]
)
def test_each_kind_of_weight_runs(writer, tmp_path):
    writers.save_model(tmp_path, writer)
    assert_own_logits(qsdk.load_pretrained(tmp_path))


@pytest.mark.parametrize("file", sorted((ROOT / "tests" / "data" / "gguf").glob("*.gguf")), ids=lambda file: file.stem)
def test_a_gguf_file_gives_the_logits_of_the_model_that_was_converted(file):
    llm, expected = exact_llm(file, dtype=torch.float32), load_file(file.with_suffix(".safetensors"))
    (result,) = llm.generate(expected["input_ids"][0].tolist(), greedy(1, prompt_logprobs=-1))
    assert ("cache:" in repr(llm)) == (file.stem != "gpt-oss-dense")  # whose experts would have to be copied
    assert relative_error(as_rows(result.prompt_logprobs), expected["logits"][0, :-1].log_softmax(-1)) < 1e-5


def test_dense_layers_and_heads_of_any_even_size_run(backend):
    assert_own_logits(build(head_dim=10))
    assert_own_logits(qsdk.quantize_model(build("gemma"), skip=["layers.0.mlp.up_proj"], embeddings=True, quiet=True))


@pytest.mark.parametrize("kind", ["gemma3", "llava", "mistral3"])
def test_the_text_of_a_model_with_a_vision_tower_runs(kind):
    (model := next(tiny_models(kind))).config.text_config.final_logit_softcapping = 0.1  # which these ignore
    assert_own_logits(qsdk.quantize_model(model, quiet=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 1e-3), ("bfloat16", 6e-3), ("int8", 1e-2)])
def test_a_smaller_cache_stays_near(dtype, tolerance, backend):
    assert_own_logits(model := packed(), tolerance, kv_cache_dtype=dtype)
    with pytest.raises(AssertionError):  # so it is smaller
        assert_own_logits(model, 1e-5, kv_cache_dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@torch.no_grad()
def test_in_16_bits_it_is_as_close_to_float32_as_the_models_own_code(family, dtype, backend):
    model = packed(family, dtype=dtype)
    results = exact_llm(model, kv_cache_dtype="auto").generate(IDS.tolist(), greedy(1, prompt_logprobs=-1))
    ours, theirs = torch.stack([as_rows(result.prompt_logprobs) for result in results]), model(IDS).logits.float()
    exact = model.float()(IDS).logits[:, :-1].log_softmax(-1)
    assert relative_error(ours, exact) < 1.1 * relative_error(theirs[:, :-1].log_softmax(-1), exact)


def test_a_weight_with_no_place_is_not_dropped():
    (model := packed()).model.layers[0].mlp.register_parameter("gain", torch.nn.Parameter(torch.ones(1)))
    with pytest.warns(qsdk.FallbackWarning, match="one request at a time, because .*mlp.gain has no place"):
        exact_llm(model)


def test_settings_for_single_layers_are_not_dropped():
    (model := packed("mistral")).config.per_layer_config = {1: {"sliding_window": 3}}
    with pytest.warns(qsdk.FallbackWarning, match="its layers have settings of their own"):
        exact_llm(model)


def test_composed_attention_never_holds_the_scores_of_a_whole_prompt(monkeypatch):
    monkeypatch.setattr("qsdk._spec.cache._MOST_SCORES", 4 * 48 * 3)
    sizes, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(queries, keys, values, mask, **options):
        sizes.append(queries.shape[:3].numel() * keys.shape[2])
        assert queries.shape[1] == keys.shape[1]  # with grouped heads and a mask, a GPU would take the slowest kernel
        return attend(queries, keys, values, mask, **options)

    with qsdk.use_backend("reference", strict=True):
        llm = exact_llm(packed())
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    llm.generate(PROMPTS, greedy())
    assert 0 < max(sizes) <= 4 * 48 * 3


@pytest.mark.parametrize("name", INDEX)
@torch.no_grad()
def test_each_sample_checkpoint_runs_in_the_engine(name):
    path, expected = sample(name)
    llm = exact_llm(path, dtype=torch.float32)
    (result,) = llm.generate(expected["input_ids"][0].tolist(), greedy(1, prompt_logprobs=-1))
    got, wanted = as_rows(result.prompt_logprobs), expected["logits"][0, :-1].float()
    assert "cache:" in repr(llm)
    assert error(got + wanted.logsumexp(-1, True), wanted) < INDEX[name]["logit_tol"]


def test_the_embedding_for_each_layer_is_packed_with_the_other(backend):
    model = qsdk.quantize_model(build("gemma4"), embeddings=True, quiet=True)
    assert isinstance(model.get_per_layer_input_embeddings(), qsdk.nn.QuantizedEmbedding)
    assert_own_logits(model)
