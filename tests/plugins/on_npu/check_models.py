import pytest
import torch

import qsdk
from qsdk.nn import QuantizedLinear
from samples import INDEX, error, sample
from writers import awq, bitsandbytes, gptq, save_model

pytestmark = pytest.mark.filterwarnings("error::qsdk.FallbackWarning")
offloaded_or_not = pytest.mark.parametrize("offloaded", [False, True])
REST = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")


def logits(path, dtype, ids, offloaded, layers):
    """The first layer is offloaded to the CPU if asked, and all else is on the NPU."""
    places = dict.fromkeys((*REST, *(f"model.layers.{i}" for i in range(layers))), "npu:0") | {"model.layers.0": "cpu"}
    model = qsdk.load_pretrained(path, dtype, places if offloaded else None)
    assert model.device.type == "npu"
    first, again = (model(ids.to("npu")).logits for _ in range(2))
    assert torch.equal(first, again)
    assert all(parameter.is_meta == offloaded for parameter in model.model.layers[0].parameters())
    return model, first.cpu()


def kernels(module, dtype):
    weights = [layer.qweight for layer in module.modules() if isinstance(layer, QuantizedLinear)]
    return {qsdk.explain(torch.ones(5, w.shape[1], dtype=dtype, device="npu"), w).kernel for w in weights}


@offloaded_or_not
@pytest.mark.parametrize(
    ("writer", "options", "kernel"),
    [(bitsandbytes, {}, "matmul"), (gptq, {"scattered": True}, "matmul"), (awq, {}, "matmul")],
)
def test_checkpoints_give_the_right_logits(writer, options, kernel, offloaded, tmp_path):
    dense, ids = save_model(tmp_path, writer, **options), torch.arange(5)[None]
    model, got = logits(tmp_path, torch.float16, ids, offloaded, layers=1)
    assert error(got, dense(ids).logits) < 4e-3
    assert offloaded or kernels(model, torch.float16) == {kernel}


LATER = [name for name, entry in INDEX.items() if entry["folder"] != next(iter(INDEX.values()))["folder"]]


@pytest.mark.parametrize(
    ("name", "offloaded"), [(name, way) for name in INDEX for way in (False, True)[: 2 - (name in LATER)]]
)
def test_other_libraries_files_give_the_right_logits(name, offloaded):
    path, expected = sample(name)
    model, got = logits(path, None, expected["input_ids"][:, :5], offloaded, layers=2)
    tolerance = 3e-2 if model.dtype == torch.bfloat16 else INDEX[name]["logit_tol"]
    assert error(got, expected["logits"][:, :5]) < tolerance
    if name.startswith(("gptq", "awq_gemm", "ct_", "torchao")) and "fp" not in name:
        assert kernels(model.model.layers[1], model.dtype) == {"matmul"}
