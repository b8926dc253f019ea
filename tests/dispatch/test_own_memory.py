"""Weights go to a device with its own memory once, whenever it is chosen, and nothing that a user does can tell."""

import copy
import gc
import pickle
import warnings

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import families
import qsdk
from keepers import Keeper, WholeKeeper
from qsdk.backend import Cache
from support import assert_layer, assert_product, make_layer, register, relative_error, tiny_llama

pytestmark = pytest.mark.filterwarnings("error::qsdk.FallbackWarning")
IDS = torch.arange(3, 12)[None]


@pytest.fixture(params=[Keeper, WholeKeeper])
def chip(request):
    register("chip", backend := request.param())
    return backend


def tied_model():
    return qsdk.quantize_model(tiny_llama(tied=True), "int4", embeddings=True, quiet=True)


def test_a_layer_that_was_made_first_is_uploaded_once_and_leaves_the_host(chip):
    layer, x = make_layer(), torch.randn(3, 256)
    weight, host = copy.deepcopy(layer.qweight), StorageWeakRef(layer.codes.untyped_storage())
    qsdk.set_backend("chip")
    for rows in (3, 3, 1):
        assert_product(layer(x[:rows]), x[:rows], weight, layer.bias)
    assert (chip.counts["upload"], chip.counts["download"], host.expired()) == (1, 0, True)
    assert (layer.qweight.nbytes, layer.qweight.bits_per_weight) == (weight.nbytes, weight.bits_per_weight)


def test_another_backend_takes_the_weight_back_and_frees_the_device(chip):
    layer, x = make_layer(), torch.randn(3, 256)
    with qsdk.use_backend("chip"):
        layer(x)
    with qsdk.use_backend("reference"):
        assert_layer(layer, x)
        assert_layer(layer, x)
    assert (chip.counts["download"], len(chip.held)) == (1, 0)


def test_a_write_to_a_layers_tensors_is_seen(chip):
    layer, other, x = make_layer(), make_layer(), torch.randn(3, 256)
    qsdk.set_backend("chip")
    layer(x)
    layer.codes.data.copy_(other.codes)
    layer.scales = other.scales
    assert_product(layer(x), x, other.qweight, layer.bias)


def test_functional_call_runs_the_tensors_that_it_is_given_and_leaves_none_behind(chip):
    layer, other, x = make_layer(), make_layer(), torch.randn(3, 256)
    weight = copy.deepcopy(layer.qweight)
    qsdk.set_backend("chip")
    layer(x)
    with pytest.warns(qsdk.FallbackWarning, match="uploaded to chip for every call"):
        got = torch.func.functional_call(layer, dict(other.named_parameters()), x)
    assert_product(got, x, other.qweight, other.bias)
    assert_product(layer(x), x, weight, layer.bias)


def test_a_bare_weight_says_that_it_is_uploaded_for_every_call_until_it_is_prepared(chip):
    weight, x = qsdk.quantize(torch.randn(64, 256)), torch.randn(1, 256)
    qsdk.set_backend("chip")
    with pytest.warns(qsdk.FallbackWarning, match="qsdk.prepare keeps it there"):
        qsdk.linear(x, weight)
    prepared = qsdk.prepare(weight)
    assert_product(qsdk.linear(x, prepared) + 0 * qsdk.linear(x, prepared), x, weight)
    assert chip.counts["upload"] == 2
    assert torch.equal(pickle.loads(pickle.dumps(prepared)).tensors["codes"], weight.tensors["codes"])


def test_backward_reads_the_weight_back_at_most_once(chip):
    layer, x = make_layer(), torch.randn(3, 256, requires_grad=True)
    dense = qsdk.dequantize(layer.qweight)
    qsdk.set_backend("chip")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(3):
            layer(x).sum().backward()
    assert relative_error(x.grad, 3 * dense.sum(0).expand(3, -1)) < 1e-5
    lacks_it = type(chip) is Keeper
    assert (chip.counts["upload"], chip.counts["download"]) == (1, lacks_it)
    assert any("has no matmul_backward" in str(own.message) for own in said) == lacks_it


def test_a_compiled_layer_runs_where_it_was_prepared(chip):
    layer, x = make_layer(), torch.randn(3, 256)
    weight = copy.deepcopy(layer.qweight)
    qsdk.set_backend("chip")
    compiled = torch.compile(qsdk.prepare(layer), fullgraph=True, backend="eager")
    assert_product(compiled(x), x, weight, layer.bias)
    assert chip.counts["upload"] == 1


def test_a_tied_head_is_on_the_device_once_and_stays_tied(chip, tmp_path):
    model, other = tied_model(), tied_model()
    expected, others = model(IDS).logits, other(IDS).logits
    qsdk.set_backend("chip")
    assert relative_error(model(IDS).logits, expected) < 1e-5
    assert model.lm_head.qweight.resident is model.model.embed_tokens.qweight.resident is not None
    assert len(chip.held) == 2 * 7 + 1

    twin = copy.deepcopy(model)
    assert twin.lm_head.codes is twin.model.embed_tokens.codes
    model(IDS)
    model.save_pretrained(tmp_path)
    assert relative_error(qsdk.load_pretrained(tmp_path)(IDS).logits, expected) < 1e-5
    model(IDS)
    model.load_state_dict({k: v for k, v in other.state_dict().items() if "lm_head" not in k}, strict=False)
    assert relative_error(model(IDS).logits, others) < 1e-5


def test_a_model_on_the_device_exports_and_turns_dense(chip, tmp_path):
    model = tied_model()
    expected = model(IDS).logits
    qsdk.set_backend("chip")
    qsdk.export(qsdk.prepare(model), tmp_path / "model.gguf", tokenizer="none")
    assert relative_error(qsdk.load_pretrained(tmp_path / "model.gguf")(IDS).logits, expected) < 1e-2
    assert relative_error(qsdk.dequantize_model(qsdk.prepare(model))(IDS).logits, expected) < 1e-5


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_generate_uploads_nothing_after_its_first_call(chip, family):
    model = qsdk.quantize_model(families.build(family), "int4", embeddings=True, quiet=True)
    options = {"max_new_tokens": 5, "do_sample": False}
    expected = model.generate(IDS, **options)
    qsdk.set_backend("chip")
    assert torch.equal(model.generate(IDS, **options), expected) and model.generate.last_refusal is None
    uploads, held = chip.counts["upload"], set(chip.held)
    assert torch.equal(model.generate(IDS, **options), expected)
    assert set(chip.held) == held and sum(own.nbytes for own in held) > 10_000
    assert chip.counts["upload"] - uploads <= (5 if type(chip) is Keeper else 0)  # with no embedding, a token's row


@pytest.fixture
def folder(tmp_path):
    tied_model().save_pretrained(tmp_path)
    return tmp_path


def test_the_engine_joins_the_inputs_of_a_backend_that_asks(chip, folder):
    def answer(llm):
        return llm.generate({"prompt_token_ids": [3, 4, 5]}, families.greedy(4))[0].outputs[0].token_ids

    expected = answer(families.exact_llm(folder, speculative=None))
    qsdk.set_backend("chip")
    llm = families.exact_llm(folder, speculative=None)
    assert sum(own.nbytes for own in chip.held) > 50_000
    chip.counts.clear()
    assert answer(llm) == expected
    assert chip.counts["product"] == 4 * (2 * (4 if chip.joins_inputs else 7) + 1)
    del llm
    families.wait_until_idle()
    gc.collect()
    assert not chip.held


def test_the_cache_is_sized_by_the_devices_memory_and_its_largest_allocation(folder):
    class Small(WholeKeeper):
        def new_cache(self, *arguments):
            return Cache(*arguments)

        def free_memory(self):
            return 2 * 2**20

    register("chip", chip := Small())
    qsdk.set_backend("chip")
    token = 2 * 2 * 64 * 4  # bytes: blocks, keys and values, width, float32
    assert families.exact_llm(folder).max_model_len == 2**20 // token
    chip.largest_allocation = 64 * 4 * 320
    assert families.exact_llm(folder).max_model_len == 320
    with pytest.raises(ValueError, match="larger buffer for its keys"):
        families.exact_llm(folder, max_model_len=400)


def test_a_device_that_is_wrong_is_refused_before_it_answers(folder):
    class Wrong(WholeKeeper):
        def values(self, weight):
            return super().values(weight).roll(1, 1)

    register("chip", Wrong())
    qsdk.set_backend("chip")
    with pytest.raises(qsdk.QsdkError, match=r"on chip are .* off those of the reference"):
        families.exact_llm(folder)
