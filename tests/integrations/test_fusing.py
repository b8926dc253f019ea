"""A fused model against the same model with its own code."""

import concurrent.futures
import copy
import pickle
import types

import pytest
import torch

import qsdk
import writers
from qsdk._integrations import fusing
from support import relative_error

transformers = pytest.importorskip("transformers")
IDS = torch.randint(3, 90, (3, 40), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 96, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "partial_rotary_factor": 0.5}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"head_dim": 32},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {**MIXED, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gemma3_text": MIXED,
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 24, "max_position_embeddings": 96},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen2_moe": {"num_experts": 5, "shared_expert_intermediate_size": 64, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "norm_topk_prob": True, **EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 1.0, **EXPERTS, **MIXED},
}


def build(family="llama", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], "eos_token_id": None, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def pair(dense=None, **options):
    """Fused, and not."""
    dense = dense or build()
    return [qsdk.quantize_model(copy.deepcopy(dense), quiet=True, fuse=fuse, **options) for fuse in (True, False)]


def refusal(model):
    return vars(model.model)[fusing.FUSION].last_refusal


@torch.no_grad()
def assert_same(models, run, fused=True, tolerance=1e-4):
    ours, theirs = map(run, models)
    assert (refusal(models[0]) is None) == fused, refusal(models[0])
    assert ours.shape == theirs.shape and relative_error(ours, theirs) < tolerance


def logits(model):
    return model(IDS[:1, :5]).logits


def in_pieces(model, sizes=(19, 1, 1, 3, 15, 1), mask=None, cache=None):
    parts, end = [], 0
    for size in sizes:
        end += size
        out = model(IDS[:, end - size : end], None if mask is None else mask[:, :end], cache=cache)
        cache = out.cache
        parts.append(out.logits)
    return torch.cat(parts, 1) * (1 if mask is None else mask[:, :end, None])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_own_logits(family, padded, backend):
    mask = (torch.arange(40) >= torch.tensor([[0], [4], [20]])).long() if padded else None
    assert_same(models := pair(build(family)), lambda model: in_pieces(model, mask=mask))
    how = "by cpu, natively" if backend == "cpu" else "by reference, composed"
    assert [text.startswith(how) for text in qsdk.explain(models[0]).fused.values()] == [True] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_in_16_bits_it_is_as_close_to_float32_as_the_models_own_code(family, dtype):
    models = [model.to(dtype) for model in pair(build(family))]
    with torch.no_grad():
        exact = in_pieces(copy.deepcopy(models[1]).float())
        ours, theirs = (relative_error(in_pieces(model), exact) for model in models)
    assert refusal(models[0]) is None and ours < 1.1 * theirs


@pytest.mark.parametrize(
    "rule",
    [
        {"rope_type": "linear"}, {"rope_type": "dynamic"}, {"rope_type": "yarn"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8},
    ],
    ids=lambda rule: rule["rope_type"],
)  # fmt: skip
def test_each_rope_rule_holds(rule):
    assert_same(pair(build(rope_parameters={"factor": 4.0, **rule}, max_position_embeddings=20)), in_pieces)


@pytest.mark.parametrize(
    "writer", [lambda n, k: writers.gptq(n, k, scattered=True), writers.bitsandbytes, writers.vptq]
)
def test_each_kind_of_weight_is_fused(writer, tmp_path):
    writers.save_model(tmp_path, writer)
    assert_same([qsdk.load_pretrained(tmp_path, fuse=fuse) for fuse in (True, False)], in_pieces)


def test_a_block_with_a_dense_layer_is_composed_between_native_ones():
    assert_same(models := pair(skip=["layers.0.mlp.up_proj", "lm_head"]), in_pieces)
    assert "composed" in qsdk.explain(models[0]).fused["model.layers.0.mlp"]


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}, {"prompt_lookup_num_tokens": 3},
        {"assistant_model": True}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5},
    ],
    ids=str,
)  # fmt: skip
def test_generate_gives_the_same_tokens(family, options):
    def generate(model):
        torch.manual_seed(1)
        given = {"assistant_model": helper} if "assistant_model" in options else options
        return model.generate(IDS[:1, :6].repeat(1, 2), max_new_tokens=20, **given)

    helper = pair(dense := build(family), scheme="int3")[0]
    assert_same(pair(dense), generate, fused="cache_implementation" not in options, tolerance=1e-9)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mistral"])
def test_a_static_cache_is_filled_as_the_models_own_code_fills_it(family, padded, backend):
    mask = (torch.arange(40) >= torch.tensor([[0], [4], [20]])).long() if padded else None

    def run(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=45)
        in_pieces(model, (7, 1), cache=cache)
        cache.reset()
        got = in_pieces(model, mask=mask, cache=cache)
        assert [int(layer.get_seq_length()) for layer in cache.layers] == [40, 40]
        if family != "mistral":
            with pytest.raises(IndexError):
                model(IDS[:, :6], cache=copy.deepcopy(cache))
        return got

    assert_same(pair(build(family)), run, fused=family != "mistral")  # its cache slides


@torch.no_grad()
def test_the_cache_grows_in_place_and_holds_what_the_models_own_would():
    models = pair()
    caches = [model(IDS).cache for model in models]
    places = set()
    for step in range(200):
        for model, cache in zip(models, caches, strict=True):
            model(IDS[:, step % 40, None], cache=cache)
        places.add(caches[0].layers[0].keys.untyped_storage().nbytes())
    assert len(places) == 2
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=1e-3, atol=1e-3)


def shallow_copy(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


@pytest.mark.parametrize("fork", [shallow_copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_and_crops_of_a_cache_never_write_over_each_other(fork):
    def run(model):
        first = model(IDS[:, :10]).cache
        second, third = fork(first), fork(first)
        third.crop(-3)
        for token in range(10, 13):
            parts = [model(IDS[:, token + i, None], cache=c).logits for i, c in enumerate((first, second, third))]
        return torch.cat(parts)

    assert_same(pair(), run)


def test_a_cache_passes_between_the_two_paths_and_between_modes():
    def run(model):
        with torch.inference_mode():
            cache = model(IDS[:, :10], cache=transformers.DynamicCache()).cache
        model(IDS[:, 10:11], cache=cache)
        model(IDS[:, 11:12], cache=cache, output_hidden_states=True)
        return model(IDS[:, 12:13], past_key_values=cache).logits

    assert_same(pair(), run)


def double(module, inputs, output):
    return 2 * output


def mlp(model):
    return model.model.layers[1].mlp


def adapt(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)


def reloaded(model):
    torch.manual_seed(5)
    model.load_state_dict(pair()[0].state_dict())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: mlp(model).up_proj.register_forward_hook(double), "up_proj has a hook"),
        (lambda model: mlp(model).register_forward_pre_hook(lambda _, given: 2 * given[0]), "mlp has a hook"),
        (lambda model: setattr(mlp(model), "forward", lambda x: x), "forward of layers.1.mlp was replaced"),
        (lambda model: setattr(mlp(model), "act_fn", torch.nn.ReLU()), "ReLU"),
        (adapt, "adapter"),
        (lambda model: model.model.embed_tokens.register_forward_hook(double), None),
        (lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(2), None),
        (lambda model: setattr(mlp(model).up_proj.bias, "data", torch.arange(192.0)[::2] / 99), None),
        (lambda model: setattr(mlp(model).up_proj, "qweight", mlp(model).gate_proj.qweight), None),
        (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0), None),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), None),
        (lambda model: model.model.layers.pop(1) and setattr(model.config, "use_cache", False), None),
        (reloaded, None),
    ],
)
def test_a_change_between_calls_is_seen(change, words):
    assert_same(models := pair(), logits)
    before = logits(models[1])
    for model in models:
        change(model)
    assert relative_error(logits(models[1]), before) > 1e-3
    assert_same(models, logits, fused=not words)
    assert not words or words in qsdk.explain(models[0]).not_fused["model"]


@pytest.mark.parametrize("caller", ["streamer", "processor", "constraint", "hook"])
def test_a_change_in_the_middle_of_generate_is_seen(caller):
    def generate(model):
        norm = model.model.layers[0].input_layernorm.weight

        def change(*arguments):
            norm.data = -norm.data

        options = {
            "streamer": {"streamer": types.SimpleNamespace(put=change, end=int)},
            "processor": {"logits_processor": [lambda ids, scores: change() or scores]},
            "constraint": {"prefix_allowed_tokens_fn": lambda *_: change() or list(range(96))},
        }
        if caller == "hook":
            model.lm_head.register_forward_hook(change)
        return model.generate(IDS[:1, :6], max_new_tokens=9, **options.get(caller, {}))

    assert_same(pair(), generate, tolerance=1e-9)


def test_it_is_fused_again_once_a_hook_is_gone():
    with mlp((models := pair())[0]).register_forward_hook(double), torch.no_grad():
        logits(models[0])
    assert_same(models, logits)


def test_patched_library_code_takes_the_models_own_path(monkeypatch):
    source = transformers.models.llama.modeling_llama
    assert_same(models := pair(), logits)
    with monkeypatch.context() as patch:
        patch.setattr(source.LlamaMLP, "forward", lambda self, x: x)
        assert_same(models, logits, fused=False)
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert_same(models, logits, fused=False)


def test_a_block_that_only_looks_the_same_is_caught_on_first_use(monkeypatch):
    def halved(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) / 2

    halved.__module__ = (kind := transformers.models.llama.modeling_llama.LlamaMLP).__module__
    monkeypatch.setattr(kind, "forward", halved)
    assert_same(models := pair(), logits, fused=False)
    assert "gave another result" in refusal(models[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model(IDS, output_hidden_states=True).hidden_states[1],
        lambda model: model(IDS, attention_mask=torch.ones(3, 1, 40, 40, dtype=torch.bool)).logits,
        lambda model: model(IDS, position_ids=torch.arange(40)[None] % 10, use_cache=False).logits,
        lambda model: model(IDS, is_causal=False).logits,
        lambda model: torch.enable_grad()(logits)(model),
        lambda model: torch.autocast("cpu")(logits)(model),
        lambda model: logits(model.train()),
    ],
)
def test_a_call_that_steps_cannot_serve_takes_the_models_own_code(call):
    assert_same(models := pair(), call, fused=False, tolerance=1e-9)
    assert refusal(models[0]) in str(qsdk.explain(models[0]))
    assert_same([model.eval() for model in models], logits)


def test_threads_share_a_model():
    fused, own = pair()
    prompts = [IDS[row % 3, None, : 4 + row] for row in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: fused.generate(ids, max_new_tokens=12), prompts))
    assert all(
        torch.equal(got, own.generate(ids, max_new_tokens=12)) for got, ids in zip(results, prompts, strict=True)
    )


def test_a_copy_is_fused_by_itself_and_the_state_is_unchanged():
    assert_same(models := pair(), logits)
    assert models[0].state_dict().keys() == models[1].state_dict().keys()
    assert_same([pickle.loads(pickle.dumps(models[0])), models[1]], logits)
    assert b"qsdk" not in pickle.dumps(models[0].dequantize())


def test_explain_says_what_is_packed_and_why_nothing_is_fused():
    explanation = qsdk.explain(pair()[1])
    assert len(explanation.packed) == 14 and explanation.not_fused == {"model": "fuse=False was given"}
    assert "model.layers.*.mlp.up_proj (2): nf4" in str(explanation) and "the head is dense" in str(explanation)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("cropped", [0, 2])
def test_a_saved_cache_holds_its_own_tokens_and_nothing_else(family, cropped):
    ours, theirs = pair(build(family))
    caches = [model(IDS[:, :5]).cache for model in (ours, theirs)]
    for cache in caches if cropped else ():
        cache.crop(-cropped)
    assert refusal(ours) is None and len(pickle.dumps(caches[0])) < 1.1 * len(pickle.dumps(caches[1]))
    for copied in (pickle.loads(pickle.dumps(caches[0])), copy.deepcopy(caches[0])):
        held = [tensor for layer in copied.layers for tensor in (layer.keys, layer.values)]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in held)
        expected = theirs(IDS[:, 5:7], cache=copy.deepcopy(caches[1])).logits
        assert relative_error(ours(IDS[:, 5:7], cache=copied).logits, expected) < 1e-4


@torch.no_grad()
def test_a_tensor_that_is_saved_from_a_cache_has_only_zeros_beside_it():
    model = pair()[0]
    for _ in range(3):  # so that freed memory holds another prompt's keys
        model(IDS)
    keys = model(IDS[:, :3]).cache.layers[0].keys
    memory = torch.empty(0).set_(pickle.loads(pickle.dumps(keys)).untyped_storage())
    assert refusal(model) is None and memory.count_nonzero() == keys.count_nonzero()
