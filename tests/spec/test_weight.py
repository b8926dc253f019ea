import copy
import dataclasses
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import qsdk
from qsdk._conformance import oracle
from qsdk._conformance.recipes import RECIPES, recipe_format
from qsdk._spec.format import GroupedFormat, parse_format
from qsdk._spec.slicing import take_rows
from qsdk.backend import QuantizedWeight, pack_bits, tile, unpack_bits, untile
from support import DTYPES, SCHEMES


@given(bits=st.integers(1, 31), count=st.integers(1, 200))
def test_packing_is_one_little_endian_number(bits, count):
    codes = torch.randint(0, 2**bits, (2, count))
    words = pack_bits(codes, bits)
    number = int.from_bytes(words[1].numpy().tobytes(), "little")
    assert number == sum(code << (index * bits) for index, code in enumerate(codes[1].tolist()))
    assert torch.equal(unpack_bits(words, bits, count), codes.int())


def test_the_documented_example_decodes(backend):
    format = GroupedFormat(shape=(1, 8), scheme="int4", bits=4, group_size=8, scale_type="bfloat16", zero_point=8)
    codes = torch.zeros(1, 4, 64, dtype=torch.int32)
    scales = torch.zeros(1, 1, 32, dtype=torch.int32)
    codes[0, 0, 0], scales[0, 0, 0] = 0x76543210, 0x3F00
    weight = QuantizedWeight(format, {"codes": codes, "scales": scales}, torch.float32)
    expected = [[-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5]]
    assert qsdk.dequantize(weight).tolist() == expected
    assert oracle.decode(weight).values.tolist() == expected


def test_tiles_pad_with_zeros():
    matrix = torch.arange(1, 131).view(65, 2)
    tiles = tile(matrix)
    assert tiles.shape == (2, 2, 64)
    assert tiles[1, 1, 0] == matrix[64, 1] and not tiles[1, :, 1:].any()
    assert torch.equal(untile(tiles, 65), matrix)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.native
def test_backends_dequantize_to_the_same_bits(scheme, dtype):
    weight = qsdk.quantize(torch.randn(130, 200), scheme)
    with qsdk.use_backend("reference"):
        expected = qsdk.dequantize(weight, dtype)
    with qsdk.use_backend("cpu", strict=True):
        assert torch.equal(qsdk.dequantize(weight, dtype), expected)


def test_the_smallest_e8m0_scale_is_subnormal_not_zero(backend):
    weight = qsdk.quantize(torch.full((1, 32), 4.0), "mxfp4")
    weight.tensors["scales"].zero_()
    assert qsdk.dequantize(weight)[0, 0].item() == 2.0**-125


def test_a_weight_reports_its_shape_and_size():
    weight = qsdk.quantize(torch.randn(128, 256))
    assert (weight.shape, weight.dtype, weight.device.type) == ((128, 256), torch.float32, "cpu")
    assert weight.nbytes == 128 * 256 * 4.5 / 8 + 64
    assert weight.bits_per_weight == 8 * weight.nbytes / (128 * 256)


@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (lambda t: t[:, :-1], ValueError, "scales has shape"),
        (lambda t: t.long(), TypeError, "scales has dtype torch.int64"),
        (lambda t: t.view(torch.float16), TypeError, "scales has dtype torch.float16"),
        (lambda t: t.to("meta"), ValueError, "scales tensor is on meta but its codes tensor is on cpu"),
        (lambda t: None, ValueError, "needs a scales tensor"),
    ],
)
def test_a_weight_checks_its_tensors(damage, error, words):
    weight = qsdk.quantize(torch.randn(8, 64))
    with pytest.raises(error, match=words) as caught:
        QuantizedWeight(weight.format, {**weight.tensors, "scales": damage(weight.tensors["scales"])}, weight.dtype)
    assert isinstance(caught.value, qsdk.QsdkError)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_stored_type_is_one_that_nccl_and_gloo_can_send(recipe):
    stored = {dtype for _, _, dtype in recipe_format(recipe, 70, 201).stored}
    assert stored <= {torch.int32, torch.uint8, torch.int8}


def test_reals_may_come_in_their_own_dtype_and_from_any_address():
    weight = qsdk.quantize(torch.randn(8, 64))
    shifted = torch.cat([torch.zeros(1).bfloat16(), weight.part("scales").flatten()])[1:].view(1, 2, 64)
    twin = QuantizedWeight(weight.format, {**weight.tensors, "scales": shifted}, weight.dtype)
    assert torch.equal(twin.tensors["scales"], weight.tensors["scales"])


def test_a_weight_is_a_pytree_and_can_be_copied():
    weight = qsdk.quantize(torch.randn(8, 64), "int4", symmetric=False)
    copies = (pytree.tree_map(torch.clone, weight), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)))
    for twin in copies:
        assert torch.equal(qsdk.dequantize(twin), qsdk.dequantize(weight))
        assert twin.tensors["codes"].data_ptr() != weight.tensors["codes"].data_ptr()


def test_a_cast_rounds_nothing():
    weight = qsdk.quantize(torch.randn(8, 64))
    half = weight.to(torch.float16)
    assert qsdk.dequantize(half).dtype == torch.float16
    assert torch.equal(qsdk.dequantize(half, torch.float32), qsdk.dequantize(weight))


def test_slabs_cover_the_weight_and_copy_nothing():
    weight = qsdk.quantize(torch.randn(700, 2048), "int3")
    slabs = [slab for _, slab in weight.slabs()]
    assert len(slabs) > 1
    assert slabs[0].tensors["codes"].data_ptr() == weight.tensors["codes"].data_ptr()
    assert torch.equal(torch.cat([qsdk.dequantize(slab) for slab in slabs]), qsdk.dequantize(weight))


def test_rows_can_be_taken_in_any_order():
    weight, rows = qsdk.quantize(torch.randn(150, 70)), torch.tensor([149, 0, 64, 0])
    assert torch.equal(qsdk.dequantize(take_rows(weight, rows)), qsdk.dequantize(weight)[rows])


def test_format_text_round_trips():
    format = dataclasses.replace(qsdk.quantize(torch.ones(3, 64), "int4").format, permuted=True, offsets=True)
    assert parse_format(format.text) == format


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version":1', '"version":2', "version 2 .* upgrade qsdk"),
        ('"grouped"', '"trellis"', "kind 'trellis'"),
        ('"bits":4', '"bits":9', "bits=9"),
        ('"bits":4', '"bits":4,"sparse":true', "sparse"),
        ("{", "[", "unreadable"),
    ],
)
def test_an_unknown_format_is_refused_by_name(old, new, words):
    with pytest.raises(qsdk.QsdkError, match=words):
        parse_format(qsdk.quantize(torch.ones(3, 64)).format.text.replace(old, new))
