"""Every error that qsdk raises is a QsdkError, and keeps the type that callers already catch."""

import errno
import pickle
import traceback

import pytest
import torch
from torch import nn

import qsdk
from qsdk_backends.reference import ReferenceBackend
from support import make_layer, register


class DriverError(Exception):
    def __init__(self, code, *, where):
        super().__init__(f"code {code} in {where}")
        self.code = code


def fail(*_):
    raise DriverError(7, where="the driver")


def product(layer):
    return [layer(torch.ones(256)) for _ in range(2)]  # the second call is the bound one


@pytest.mark.parametrize(
    ("methods", "call"),
    [
        ({"dequantize": fail}, lambda layer: qsdk.dequantize(layer.qweight)),
        ({"dequantize": fail}, product),
        ({"gemv": fail}, lambda layer: layer(torch.ones(256, requires_grad=True))),
        ({"matmul_backward": fail}, lambda layer: layer(torch.ones(256, requires_grad=True)).sum().backward()),
        ({"gemv": lambda *_: torch.ones(1, 64), "bind": fail}, product),
        ({"gemv": lambda *_: torch.ones(1, 64), "bind": lambda *_: fail}, product),
        ({"prepare": fail, "unprepare": fail}, qsdk.prepare),
        ({"prepare": lambda _, w: w.tensors, "unprepare": fail}, lambda layer: qsdk.prepare(layer).state_dict()),
        ({"activate": fail}, None),
    ],
)
def test_a_backends_error_keeps_its_type_fields_and_traceback(methods, call):
    register("faulty", type("Faulty", (ReferenceBackend,), methods)())
    with pytest.raises(DriverError, match=r"^code 7 in the driver$") as caught, qsdk.use_backend("faulty"):
        call(make_layer().requires_grad_(False))
    assert isinstance(caught.value, qsdk.QsdkError) and caught.value.code == 7
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: qsdk.quantize(torch.ones(4, 4).to_sparse()), RuntimeError),
        (lambda: qsdk.quantize(torch.ones(4, 4)).to("nowhere"), RuntimeError),
        (lambda: qsdk.join(3), TypeError),
        (lambda: make_layer().qweight.part("zeros"), KeyError),
        (lambda: qsdk.linear(torch.ones(2, 256).to_sparse(), make_layer().qweight), RuntimeError),
        (lambda: qsdk.nn.QuantizedLinear(8, 8, device="nowhere"), RuntimeError),
        (lambda: qsdk.nn.QuantizedLinear.from_qweight(make_layer().qweight, bias=1.0), AttributeError),
        (lambda: qsdk.quantize_model(nn.Sequential(), shceme="nf4"), TypeError),
        (lambda: qsdk.read_checkpoint("/" + "x" * 5000), OSError),
    ],
)
def test_an_error_from_torch_or_the_system_is_ours_too_and_can_be_pickled(call, kind):
    with pytest.raises(qsdk.QsdkError) as caught:
        call()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, kind) and isinstance(error, qsdk.QsdkError) and str(error) == str(caught.value)
        assert kind is not OSError or error.errno == errno.ENAMETOOLONG


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning, match="must stay dense") as caught:
        qsdk.quantize_model(nn.Sequential(nn.Linear(8, 8), nn.Conv2d(8, 8, 3)), quiet=True)
    assert [warning.filename for warning in caught] == [__file__]
