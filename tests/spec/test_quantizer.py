import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qsdk
from qsdk._spec.scales import E4M3
from support import DTYPES, SCHEMES, relative_error

# On normal data. Min-max rounding gives 0.092 for nf4 and 0.097 for int4.
ERRORS = {"nf4": 0.079, "fp4": 0.092, "mxfp4": 0.115, "int2": 0.34, "int3": 0.168, "int4": 0.084, "int8": 0.007}
ERRORS |= {"iq4_nl": 0.079, "int5": 0.042, "int6": 0.021, "nvfp4": 0.085, "fp8": 0.028}
VARIANTS = [(scheme, True) for scheme in SCHEMES] + [(scheme, False) for scheme in SCHEMES if "int" in scheme]


def round_trip(weight, scheme, **options):
    return qsdk.dequantize(qsdk.quantize(weight, scheme, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("scheme", "symmetric"), VARIANTS)
def test_each_scheme_keeps_its_error_and_the_sources_dtype(scheme, symmetric, dtype):
    weight = torch.randn(200, 512).to(dtype)
    back = round_trip(weight, scheme, symmetric=symmetric)
    assert back.dtype == dtype
    assert relative_error(back, weight) < ERRORS[scheme]


@pytest.mark.parametrize(("k", "group"), [(96, 64), (100, 64), (288, 64), (576, 128), (33, 32), (50, 7), (70, -1)])
def test_a_short_last_group_is_as_good_as_the_others(k, group):
    weight = torch.randn(256, k)
    weight[:, k - k % abs(group) :] *= 100
    back = round_trip(weight, "nf4", group_size=group)
    assert relative_error(back[:, -1], weight[:, -1]) < 0.11
    assert relative_error(back[:, :5], weight[:, :5]) < 0.11


@pytest.mark.parametrize(("scheme", "symmetric"), VARIANTS)
def test_zeros_stay_zero_and_tiny_values_stay_finite(scheme, symmetric):
    weight = torch.randn(6, 256)
    weight[0], weight[1, :128], weight[2, ::3] = 0, 0, 0
    weight[3] *= 1e-40
    weight[4] *= 1e-7
    for source in (weight, weight.half()):
        back = round_trip(source, scheme, symmetric=symmetric)
        assert back.isfinite().all()
        assert not back[0].any() and not back[1, :128].any()
        assert back[2, ::3].all() if scheme == "iq4_nl" else not back[source == 0].any()  # it has no level at zero
        assert back[3].abs().max().item() < 1e-37
    if scheme == "nvfp4":  # its scales span 2 ** 18, under one for the whole weight
        weight[4] *= 1e4
    assert relative_error(round_trip(weight, scheme, symmetric=symmetric)[4], weight[4]) < 1.5 * ERRORS[scheme]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("scheme", "symmetric"), VARIANTS)
def test_the_largest_values_stay_finite(scheme, symmetric, dtype):
    weight = ((2 * torch.rand(64, 128) - 1) * torch.finfo(dtype).max).to(dtype)
    weight[:, 0] = torch.finfo(dtype).max
    back = round_trip(weight, scheme, symmetric=symmetric)
    assert back.isfinite().all()
    assert relative_error(back, weight) < 2 * ERRORS[scheme]


@pytest.mark.parametrize(("scheme", "symmetric"), VARIANTS)
def test_a_constant_group_comes_back(scheme, symmetric):
    for value in (1.0, -3.0):
        weight = torch.full((2, 64), value)
        assert relative_error(round_trip(weight, scheme, symmetric=symmetric), weight) < 2**-8


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_the_float_schemes_have_the_positive_scales_that_other_runtimes_need(scheme):
    weight = qsdk.quantize(torch.randn(1200, 512) * torch.linspace(1, 9, 1200)[:, None], scheme)  # several slabs
    scales = weight.part("scales")[:-1]
    assert (scales > 0).all() and (scales < 127).all()
    assert scheme == "fp8" or len(weight.part("super_scales")[:-1].unique()) == 1


def test_e4m3_rounds_as_torchs_own_type_does():
    values = torch.cat([torch.arange(127).byte().view(torch.float8_e4m3fn).float(), torch.rand(999) ** 9 * 448])
    values = torch.cat([values, (values[:126] + values[1:127]) / 2, -values[1:]])
    assert torch.equal(E4M3.encode(values), values.to(torch.float8_e4m3fn).view(torch.uint8))
    assert torch.equal(E4M3.decode(E4M3.encode(values)), values.to(torch.float8_e4m3fn).float())


def test_strides_of_the_source_do_not_matter():
    source = torch.randn(96, 128)
    for view in (source.T, source[::2], source[:, ::2], source[:1].expand(5, 128)):
        assert torch.equal(round_trip(view, "nf4"), round_trip(view.contiguous(), "nf4"))


@given(n=st.integers(1, 140), k=st.integers(1, 140), group=st.integers(1, 150), variant=st.sampled_from(VARIANTS))
def test_any_shape_and_group_quantizes_and_leaves_its_source_alone(n, k, group, variant):
    weight = torch.randn(n, k)
    before = weight.clone()
    back = round_trip(weight, variant[0], group_size=group, symmetric=variant[1])
    assert torch.equal(weight, before)
    assert relative_error(back, weight) < 2.5 * ERRORS[variant[0]]


def test_ambient_settings_change_nothing():
    weight = torch.randn(8, 64)
    expected = round_trip(weight, "nf4")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            assert torch.equal(round_trip(weight, "nf4"), expected)
    finally:
        torch.set_default_dtype(torch.float32)


class LargestFloatTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            sizes = [t.numel() for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point()]
            self.elements = max([self.elements, *sizes])
        return result


def test_working_memory_is_bounded_by_a_slab():
    weight = torch.randn(4096, 1024).bfloat16()
    with LargestFloatTensor() as watch:
        qsdk.quantize(weight)
    assert 0 < watch.elements <= weight.numel() / 8


def test_the_reference_product_never_holds_the_dense_weight():
    from qsdk._ops.operators import LINEAR, LINEAR_BACKWARD

    weight = qsdk.quantize(torch.randn(4096, 1024), "int4")
    with qsdk.use_backend("reference"), LargestFloatTensor() as watch:
        LINEAR.run(LINEAR, torch.randn(2, 1024), weight, None)
        LINEAR_BACKWARD.run(LINEAR_BACKWARD, torch.randn(2, 4096), weight)
    assert 0 < watch.elements <= 4096 * 1024 / 8


@pytest.mark.parametrize(
    ("weight", "options", "error", "words"),
    [
        (torch.tensor([[1.0, 2.0], [3.0, torch.nan]]), {}, ValueError, r"weight\[1, 1\] is nan"),
        (torch.tensor([[-torch.inf, 2.0]]), {}, ValueError, r"weight\[0, 0\] is -inf"),
        (torch.ones(4, 4, dtype=torch.int32), {}, TypeError, "dtype torch.int32"),
        (torch.ones(4, 4, dtype=torch.float64), {}, TypeError, "dtype torch.float64"),
        (torch.ones(4), {}, ValueError, r"shape \[4\]"),
        (torch.ones(0, 4), {}, ValueError, r"shape \[0, 4\]"),
        ([[1.0]], {}, TypeError, "not list"),
        (torch.ones(4, 4), {"group_size": 0}, ValueError, "group_size=0"),
        (torch.ones(4, 4), {"group_size": -2}, ValueError, "group_size=-2"),
        (torch.ones(4, 4), {"group_size": 32.0}, TypeError, "group_size=32.0"),
        (torch.ones(4, 4), {"scheme": "NF_4"}, ValueError, "unknown scheme 'NF_4': did you mean 'nf4'"),
        (torch.ones(4, 4), {"symmetric": False}, ValueError, "needs an integer scheme"),
    ],
)
def test_bad_input_is_named(weight, options, error, words):
    with pytest.raises(error, match=words) as caught:
        qsdk.quantize(weight, **options)
    assert isinstance(caught.value, qsdk.QsdkError)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_asymmetric_group_far_from_zero_uses_all_its_levels(sign):
    values = sign * (10.5 + 3.5 * torch.rand(64, 256))
    decoded = qsdk.dequantize(qsdk.quantize(values, "int4", symmetric=False))
    assert (decoded - values).square().mean().sqrt() < 0.07
