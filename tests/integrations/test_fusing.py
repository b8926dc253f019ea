"""`model.generate` on qsdk's decoder, against the same model with its own code."""

import concurrent.futures
import copy
import functools
import pickle
import types

import pytest
import torch

import qsdk
from families import FAMILIES, IDS, TOWERS, build
from support import relative_error

transformers = pytest.importorskip("transformers")
SOURCE = transformers.models.llama.modeling_llama
PADDED = (torch.arange(20) >= torch.tensor([[0], [4], [18]])).long()
WHOLE = {"return_dict_in_generate": True, "output_logits": True}


def pair(dense=None, **options):
    """Fused, and not."""
    dense = dense or build()
    return [qsdk.quantize_model(copy.deepcopy(dense), quiet=True, fuse=fuse, **options) for fuse in (True, False)]


def assert_same(models, run, fused=True, tolerance=1e-4):
    ours, theirs = map(run, models)
    assert (models[0].generate.last_refusal is None) == fused, models[0].generate.last_refusal
    assert ours.shape == theirs.shape and relative_error(ours, theirs) < tolerance


def logits(model, ids=IDS[:1, :5], **options):
    return torch.stack(model.generate(ids, **{"max_new_tokens": 4} | WHOLE | options).logits)


def processed(model, hook=None, **options):
    """The logits, as a processor sees them. The cache stays out of the caller's reach."""
    seen = []

    def note(ids, scores):
        seen.append(scores)
        if hook and len(seen) == 3:
            model.lm_head.register_forward_hook(hook)
        return scores

    model.generate(IDS[:, :20], attention_mask=PADDED, max_new_tokens=12, logits_processor=[note], **options)
    return torch.stack(seen)


@pytest.mark.parametrize("family", FAMILIES | TOWERS)
def test_each_family_gives_its_own_logits_for_a_padded_batch(family, backend):
    latent = "kv_lora_rank" in FAMILIES.get(family, ())
    models = pair(build(family))
    assert_same(models, processed, fused=not latent and family != "phi3")  # whose rope changes on the way
    how, count = (
        "by cpu, natively" if backend == "cpu" else "by reference, composed",
        len(models[0].get_decoder().layers),
    )
    assert [text.startswith(how) for text in qsdk.explain(models[0]).fused.values()] == [True] * 2 * count * (
        not latent
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_recurrent_states_and_shared_keys_survive_a_cache_that_is_passed_on_and_a_hook_on_the_way(family):
    def two_turns(model):
        first = model.generate(IDS[:1, :12], max_new_tokens=4, return_dict_in_generate=True)
        return logits(model, torch.cat((first.sequences, IDS[:1, :3]), 1), cache=first.cache)

    assert_same(models := pair(build(family)), two_turns, fused=family == "gemma4_text")
    assert_same(models, functools.partial(processed, hook=lambda module, inputs, output: 2 * output), fused=False)


def test_a_long_prompt_is_read_in_parts_and_a_window_gives_back_its_blocks(monkeypatch):
    monkeypatch.setattr("qsdk._integrations.transformers.session._TOKENS_IN_A_PASS", 9)
    assert_same(pair(build("qwen2")), lambda m: m.generate(IDS[:, :20], attention_mask=PADDED, max_new_tokens=50))


@pytest.mark.parametrize(("rule", "fused"), [("linear", True), ("dynamic", False)])
def test_past_the_context_the_rope_is_the_models_own(rule, fused):
    dense = build(rope_parameters={"factor": 4.0, "rope_type": rule}, max_position_embeddings=20)
    assert_same(pair(dense), functools.partial(logits, max_new_tokens=25), fused)


def test_angles_that_a_cast_has_rounded_are_kept():
    assert_same([model.bfloat16().float() for model in pair(build("gemma3_text"))], functools.partial(logits, ids=IDS))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True), ({"do_sample": True, "num_return_sequences": 3, "top_p": 0.9}, True),
        ({"prefill_chunk_size": 5}, True),
        ({"do_sample": True, "num_return_sequences": 4, "eos_token_id": list(range(3, 15))}, True),
        ({"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}, True), ({"guidance_scale": 1.5}, True),
        ({"num_beams": 3}, False), ({"prompt_lookup_num_tokens": 3}, False), ({"assistant_model": True}, False),
        ({"use_cache": False}, False), ({"cache_implementation": "static"}, False),
    ],
    ids=str,
)  # fmt: skip
def test_generate_gives_the_same_tokens_and_draws(family, options, fused):
    def generate(model):
        torch.manual_seed(1)
        given, streamed = {"assistant_model": helper} if "assistant_model" in options else options, []
        streamer = None if "num_beams" in options else types.SimpleNamespace(put=streamed.append, end=int)
        tokens = model.generate(IDS[:1, :6].repeat(1, 2), max_new_tokens=20, streamer=streamer, **given)
        return torch.cat([part.flatten() for part in (tokens, *streamed, torch.randint(99, (9,)))])

    helper = pair(dense := build(family), scheme="int3")[0]
    assert_same(pair(dense), generate, fused, tolerance=1e-9)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("start", ["generate", "forward", "an empty cache"])
@torch.no_grad()
def test_a_cache_passes_between_the_two_paths(family, start, backend):
    def run(model):
        ids, mask, cache = IDS[:, :20], PADDED, transformers.DynamicCache()
        if start == "generate":
            ids, cache = (
                (out := model.generate(ids, attention_mask=mask, max_new_tokens=3, **WHOLE)).sequences,
                out.cache,
            )
        elif start == "forward":
            cache = model(ids[:, :10], mask[:, :10], (mask.cumsum(1) - 1)[:, :10]).cache
        ids = torch.cat((ids, IDS[:, 30:]), 1)
        mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - 20), value=1)
        got = logits(model, ids, attention_mask=mask, cache=cache)
        mask = torch.nn.functional.pad(mask, (0, 4), value=1)
        return torch.cat((got, model(IDS[:, :1], mask, mask.sum(1, keepdim=True) - 1, cache).logits.transpose(0, 1)))

    assert_same(pair(build(family)), run)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_cache_that_reaches_the_caller_holds_its_own_tokens_and_nothing_else(family):
    models = pair(build(family))
    models[0].generate(IDS, max_new_tokens=3)  # so that freed memory holds another prompt's keys
    ours, theirs = (model.generate(IDS[:, :4], max_new_tokens=2, **WHOLE).cache for model in models)
    assert b"qsdk" not in pickle.dumps(ours) and len(pickle.dumps(ours)) < 1.1 * len(pickle.dumps(theirs))
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        torch.testing.assert_close((own.keys, own.values), (other.keys, other.values), rtol=1e-3, atol=1e-3)
        assert own.keys.untyped_storage().nbytes() == own.keys.nbytes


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
        (lambda model: setattr(mlp(model), "forward", lambda x: x), "forward of model.layers.1.mlp was replaced"),
        (lambda model: setattr(mlp(model), "act_fn", torch.nn.ReLU()), "ReLU"),
        (adapt, "adapter"),
        (lambda model: model.model.embed_tokens.register_forward_hook(double), "embed_tokens has a hook"),
        (lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(2), None),
        (lambda model: setattr(mlp(model).up_proj.bias, "data", torch.arange(192.0)[::2] / 99), None),
        (lambda model: setattr(mlp(model).up_proj, "qweight", mlp(model).gate_proj.qweight), None),
        (
            lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
            "scaling is not what its config gives",
        ),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), "layers.1"),
        (lambda model: model.model.layers.pop(1) and setattr(model.config, "use_cache", False), "lacks a part"),
        (lambda model: model.model.rotary_emb.inv_freq.data.mul_(2), None),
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


@pytest.mark.parametrize("caller", ["streamer", "processor", "constraint"])
@pytest.mark.parametrize("hooks", [False, True])
def test_a_change_in_the_middle_of_generate_is_seen(caller, hooks):
    def generate(model):
        norm, calls = model.model.layers[0].input_layernorm, []

        def change(*arguments):
            calls.append(arguments)
            if len(calls) == 4 and hooks:
                norm.register_forward_hook(double)
            elif len(calls) == 4:
                norm.weight.data = -norm.weight.data

        options = {
            "streamer": {"streamer": types.SimpleNamespace(put=change, end=int)},
            "processor": {"logits_processor": [lambda ids, scores: change() or scores]},
            "constraint": {"prefix_allowed_tokens_fn": lambda *_: change() or list(range(96))},
        }
        return logits(model, IDS[:, :20], attention_mask=PADDED, max_new_tokens=9, **options[caller])

    assert_same(pair(), generate, fused=False)


def test_it_is_fused_again_once_a_hook_is_gone():
    with mlp((models := pair())[0]).register_forward_hook(double):
        logits(models[0])
    assert_same(models, logits)


def halved(original):
    return functools.wraps(original)(lambda *arguments, **options: original(*arguments, **options) / 2)


def halved_attention(*arguments, **options):
    return transformers.integrations.sdpa_attention.sdpa_attention_forward(*arguments, **options)[0] / 2, None


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setattr(SOURCE.LlamaMLP, "forward", halved(SOURCE.LlamaMLP.forward)),
        lambda patch: patch.setattr(SOURCE, "rotate_half", halved(SOURCE.rotate_half)),
        lambda patch: patch.setattr(SOURCE, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
        lambda patch: patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", halved_attention),
    ],
)
def test_patched_library_code_is_obeyed_even_under_functools_wraps(patch, monkeypatch):
    assert_same(models := pair(), logits)
    before = logits(models[1])
    patch(monkeypatch)
    assert relative_error(logits(models[1]), before) > 1e-3
    assert_same(models, logits, fused=False)


def test_fusing_patches_nothing():
    owners = SOURCE.LlamaModel, SOURCE.LlamaForCausalLM, transformers.GenerationMixin
    assert_same(pair(), logits)
    functions = (value for owner in owners for value in vars(owner).values() if hasattr(value, "__code__"))
    assert not any("qsdk" in function.__code__.co_filename.split("/") for function in functions)
    assert "generate" not in vars(pair()[1])


def test_a_shallow_copy_with_fewer_blocks_runs_its_own():
    def shorter(model):
        twin = copy.copy(model)
        twin._modules = {**model._modules, "model": (body := copy.copy(model.model))}
        body._modules = {**body._modules, "layers": body.layers[:1]}
        twin.config = body.config = copy.deepcopy(model.config)
        twin.config.num_hidden_layers = 1
        return twin

    assert_same(models := pair(), logits)
    assert_same(twins := list(map(shorter, models)), logits)
    assert relative_error(logits(twins[0]), logits(models[0])) > 0.1


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate(IDS, max_new_tokens=2, output_hidden_states=True, **WHOLE).hidden_states[1][1],
        lambda model: logits(model, IDS[:, :20], attention_mask=PADDED.flip(1)),
        lambda model: logits(model, position_ids=torch.arange(5)[None] * 2),
        lambda model: logits(model, None, inputs_embeds=model.model.embed_tokens(IDS)),
        lambda model: torch.autocast("cpu")(logits)(model),
        lambda model: logits(model.train()),
    ],
)
def test_a_call_that_the_decoder_cannot_serve_takes_the_models_own_code(call):
    assert_same(models := pair(), call, fused=False, tolerance=1e-9)
    assert models[0].generate.last_refusal in str(qsdk.explain(models[0]))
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
    assert_same([copy.deepcopy(models[0]), models[1]], logits)
    assert b"qsdk" not in pickle.dumps(models[0].dequantize())


def test_explain_says_what_is_packed_and_why_nothing_is_fused():
    explanation = qsdk.explain(pair()[1])
    assert len(explanation.packed) == 14 and "fuse=False was given" in explanation.not_fused["model"]
    assert "model.layers.*.mlp.up_proj (2): nf4" in str(explanation) and "the head is dense" in str(explanation)
