import copy
import pickle

import pytest
import torch

import qsdk
from support import ISAS, make_layer, relative_error, tiny_llama

IDS = torch.arange(10).view(2, 5)
rounds = pytest.mark.skipif(set(ISAS) <= {"portable", "neon"}, reason="no int8 kernel here")


@rounds
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("scheme", "limit"), [("int4", 0.007), ("nf4", 0.013)])
def test_it_happens_only_when_asked(scheme, limit, rows):
    plain, x = qsdk.quantize(torch.randn(256, 1024), scheme), torch.randn(rows, 1024)
    expected, rounded = x @ qsdk.dequantize(plain).T, qsdk.prepare(plain, activations="int8")
    assert 1e-3 < relative_error(qsdk.linear(x, qsdk.prepare(rounded)), expected) < limit
    for exact in (plain, qsdk.prepare(rounded, activations="float")):
        assert relative_error(qsdk.linear(x, exact), expected) < 1e-6


@rounds
def test_it_stays_with_a_layer_and_out_of_its_state():
    layer, x = make_layer(scheme="int4", activations="int8"), torch.randn(3, 256)
    plain = make_layer(scheme="int4")
    plain.load_state_dict(layer.state_dict())
    layer.load_state_dict(plain.state_dict())
    assert not torch.equal(layer(x), plain(x))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for same in (copy.deepcopy(layer).half().float(), pickle.loads(pickle.dumps(layer)), compiled):
        torch.testing.assert_close(same(x), layer(x), atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0] for each in (layer, plain)]
    assert torch.equal(*gradients)


@rounds
def test_a_whole_model_rounds_only_when_loaded_to(tmp_path):
    model = qsdk.quantize_model(tiny_llama(tied=True), embeddings=True, activations="int8")
    model.save_pretrained(tmp_path)
    assert torch.equal(qsdk.load_pretrained(tmp_path, activations="int8")(IDS).logits, model(IDS).logits)
    assert 1e-4 < relative_error(qsdk.load_pretrained(tmp_path)(IDS).logits, model(IDS).logits) < 0.05


def test_an_unknown_setting_is_named():
    with pytest.raises(ValueError, match="unknown activations 'int4'"):
        make_layer(activations="int4")
