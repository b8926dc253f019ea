"""Quantizing to ggml's types."""

import pytest
import torch

import qsdk
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS
from qsdk._export.gguf.blocks import to_blocks
from qsdk._export.plain import NoExactForm
from qsdk._ops import rounding
from qsdk._spec.ggml import TYPES
from qsdk._spec.lattices import LATTICES
from qsdk._spec.schemes import GGML_SCHEMES
from qsdk_backends.cpu.backend import CpuBackend
from support import ISAS, relative_error

pytestmark = pytest.mark.native
NUMBERS = {block.type.name: number for number, block in BLOCKS.items()}
# Of ggml's own quantizer on normal data, with every column as important.
GGMLS_ERRORS = {
    "q4_0": 0.08158, "q4_1": 0.06998, "q5_0": 0.04039, "q5_1": 0.03377, "q8_0": 0.005341, "q2_k": 0.2685,
    "q3_k": 0.1441, "q4_k": 0.07085, "q5_k": 0.03538, "q6_k": 0.01727, "iq2_xxs": 0.3443, "iq2_xs": 0.2994,
    "iq2_s": 0.2488, "iq3_xxs": 0.1817, "iq3_s": 0.1373, "iq4_xs": 0.07551,
}  # fmt: skip


def awkward():
    dense = torch.randn(70, 512) * torch.logspace(-3, 2, 70)[:, None]
    dense[0], dense[1, :256], dense[2], dense[3], dense[4, 7] = 0, 0, dense[2].abs() + 1, -0.5, 300
    return dense


@pytest.mark.parametrize("scheme", GGML_SCHEMES)
def test_the_error_is_no_more_than_ggmls(scheme):
    dense = torch.randn(128, 1024, generator=torch.Generator().manual_seed(0))
    assert relative_error(qsdk.dequantize(qsdk.quantize(dense, scheme.upper())), dense) < 1.01 * GGMLS_ERRORS[scheme]


@pytest.mark.parametrize("scheme", GGML_SCHEMES)
def test_its_blocks_hold_every_value_and_each_row_stays_close(scheme):
    gguf, dense = pytest.importorskip("gguf"), awkward()
    values = qsdk.dequantize(weight := qsdk.quantize(dense, scheme))
    blocks = to_blocks(weight, NUMBERS[scheme]).numpy()
    theirs = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType(NUMBERS[scheme])))
    torch.testing.assert_close(values, theirs, rtol=1e-6, atol=1e-6)
    assert not values[0].any() and not values[1, :256].any()
    errors = (values - dense).norm(dim=1) / dense.norm(dim=1)
    assert (errors[5:] < 1.25 * GGMLS_ERRORS[scheme]).all()
    # A lattice has no level at zero and few flat points, so it suits neither a spike nor a constant.
    assert (errors[1:5] < (0.75 if TYPES[scheme].lattice else 1.25 * GGMLS_ERRORS[scheme])).all()


@pytest.mark.parametrize("scheme", ["q4_0", "q2_k", "q6_k", "iq4_xs", "iq2_xs", "iq3_s"])
def test_every_processor_gives_the_same_bits(scheme, monkeypatch):
    dense, found = awkward(), []
    for isa in ISAS:
        monkeypatch.setenv("QSDK_CPU_ISA", isa)
        monkeypatch.setattr(rounding, "native", lambda _: CpuBackend().round_columns)
        found.append(qsdk.quantize(dense, scheme).tensors)
    assert all(torch.equal(tensor, found[0][name]) for tensors in found for name, tensor in tensors.items())


@pytest.mark.parametrize("scheme", ["iq2_s", "iq3_s"])
def test_a_lattice_takes_the_nearest_of_all_its_points(scheme):
    dense, lattice = torch.randn(16, 256), LATTICES[scheme]
    weight, size = qsdk.quantize(dense, scheme), TYPES[scheme].group_size
    digits = torch.tensor(lattice.points)[:, None] >> 4 * torch.arange(lattice.length) & 7
    fields = weight.part("scales")[0, :, :16].T[:, :, None] >> 4 * torch.arange(8) & 15
    scales = (2 * fields.flatten(1) + 1) * weight.part("super_scales")[0, :, :16].T.float()
    steps = (dense.abs() / scales.repeat_interleave(size, 1)).view(-1, lattice.length)
    taken = (qsdk.dequantize(weight).abs() / scales.repeat_interleave(size, 1)).view(-1, lattice.length)
    least = torch.cdist(steps.double(), weight.part("table")[digits].double()).amin(1)
    torch.testing.assert_close((taken - steps).norm(dim=1).double(), least, rtol=1e-3, atol=1e-4)


def test_rows_that_are_not_whole_long_blocks_take_a_type_that_fits():
    schemes = [qsdk.quantize(torch.randn(8, 96), scheme).format.scheme for scheme in ("iq2_s", "q4_k", "q6_k")]
    assert schemes == ["iq4_nl", "q5_0", "q8_0"]
    dense = torch.randn(8, 40)
    assert relative_error(qsdk.dequantize(qsdk.quantize(dense, "q4_k")), dense) < 0.06


def test_what_a_type_cannot_hold_is_refused(monkeypatch):
    dense = torch.randn(8, 256)
    for weight, options, words in (
        (dense * 1e6, {}, "no value above 16384"),
        (dense / 0, {}, "infinite"),
        (dense, {"group_size": 64}, "ggml fixes the groups"),
    ):
        with pytest.raises(qsdk.QsdkError, match=words):
            qsdk.quantize(weight, "q4_k", **options)
    (weight := qsdk.quantize(dense, "q4_k")).part("scales")[0, 0, 0] = 64
    with pytest.raises(NoExactForm, match="only from 0 to 63"):
        to_blocks(weight, NUMBERS["q4_k"])
    monkeypatch.setattr(rounding, "native", lambda _: None)
    with pytest.raises(qsdk.QsdkError, match="needs the cpu backend's library"):
        qsdk.quantize(dense, "q4_k")
