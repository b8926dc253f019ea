"""The native quantizer, beside the core's."""

import pytest
import torch

import qsdk
from qsdk._ops import quantizer
from qsdk_backends.cpu.backend import CpuBackend
from support import DTYPES, ISAS, relative_error

pytestmark = pytest.mark.native
SCHEMES = ["nf4", "iq4_nl", "fp4", "int2", "int3", "int4", "int5", "int6", "int8"]


def quantized_by(monkeypatch, isa, *arguments, **options):
    """The weight, and whether each slab was taken natively. With no instruction set the core does the work."""
    taken = []

    def fit(*operands):
        taken.append(CpuBackend().fit(*operands))
        return taken[-1]

    monkeypatch.setenv("QSDK_CPU_ISA", isa or ISAS[0])
    monkeypatch.setattr(quantizer, "native", lambda _: isa and fit)
    return qsdk.quantize(*arguments, **options), taken


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("group_size", [None, 7, -1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_processor_gives_the_same_bits_and_the_cores_error(scheme, group_size, dtype, monkeypatch):
    dense = torch.randn(70, 300).to(dtype)
    dense[3], dense[5, :64] = 0, 1
    runs = [quantized_by(monkeypatch, isa, dense, scheme, group_size=group_size) for isa in (None, *ISAS)]
    (core, _), (first, _) = runs[:2]
    for weight, taken in runs[1:]:
        assert taken == [True]
        assert all(torch.equal(tensor, first.tensors[name]) for name, tensor in weight.tensors.items())
    errors = [relative_error(qsdk.dequantize(weight, torch.float32), dense.float()) for weight in (first, core)]
    assert errors[0] == pytest.approx(errors[1], rel=2e-3)
    assert (first.part("codes") == core.part("codes")).float().mean() > 0.97  # the padding too


@pytest.mark.parametrize(("value", "dtype"), [(3e38, torch.float32), (1e-38, torch.float32), (65504, torch.float16)])
def test_values_at_the_ends_of_the_range_are_left_to_the_core(value, dtype, monkeypatch):
    dense = (torch.linspace(-1, 1, 64 * 32).view(32, 64).T * value).to(dtype)
    weight, taken = quantized_by(monkeypatch, ISAS[0], dense, "int4")
    assert taken == [False] and qsdk.dequantize(weight).isfinite().all()
