import ast
import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qsdk
from qsdk._conformance import oracle
from qsdk._conformance.recipes import RECIPES, make_weight, recipe_format

GROUPED = [name for name in RECIPES if not name.startswith("vptq")]


def drawn(recipe, n, k, group=None, seed=0):
    return make_weight(recipe, recipe_format(recipe, n, k, group), "random", seed)


def values(weight):
    return torch.from_numpy(oracle.decode(weight).values)


def assert_round_trip(weight, sizes, dim):
    pieces = qsdk.split(weight, sizes, dim)
    for piece, expected in zip(pieces, values(weight).split(sizes, dim), strict=True):
        assert torch.equal(values(piece), expected)
    whole = qsdk.join(pieces, dim)
    assert torch.equal(values(whole), values(weight))
    return pieces, whole


@settings(max_examples=200)
@given(st.sampled_from(GROUPED), st.integers(1, 140), st.integers(1, 600), st.integers(-2, 1), st.data())
def test_any_split_of_a_grouped_weight_keeps_every_value(recipe, n, k, dim, data):
    length = (n, k)[dim]
    cuts = data.draw(st.sets(st.integers(0, length) | st.sampled_from(range(0, length, 32)), max_size=3))
    sizes = [stop - start for start, stop in itertools.pairwise(sorted({0, length, *cuts}))]
    assert_round_trip(drawn(recipe, n, k), sizes, dim)


@pytest.mark.parametrize(
    ("recipe", "dim"),
    [("nf4", 0), ("nf4", 1), ("gptq", 0), ("q4_k", 1), ("int3-asym", 1), ("vptq", 1), ("iq2_xs", 1), ("iq1_s", 0)],
)
def test_aligned_pieces_cost_nothing_and_join_to_the_same_bytes(recipe, dim):
    weight = drawn(recipe, 512, 512)
    pieces, whole = assert_round_trip(weight, 256, dim)
    assert whole.format == weight.format
    assert all(torch.equal(whole.tensors[name], tensor) for name, tensor in weight.tensors.items())
    assert pieces[0].nbytes < 0.57 * weight.nbytes
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in pieces[0].tensors.values())


@pytest.mark.parametrize(("recipe", "sizes"), [("iq3_s", [256, 200, 312]), ("iq3-permuted", [256, 512])])
def test_a_lattice_cut_inside_a_block_becomes_plain_codes(recipe, sizes):
    pieces, _ = assert_round_trip(drawn(recipe, 70, 768), sizes, 1)
    assert [piece.format.lattice for piece in pieces] == (["iq3_s", "", ""] if len(sizes) == 3 else ["", ""])


def test_a_cut_inside_a_group_repeats_its_scale():
    weight = qsdk.quantize(torch.randn(8, 256), "int4", group_size=128)
    (left, right), _ = assert_round_trip(weight, [96, 160], 1)
    assert (left.format.group_size, right.format.group_size) == (96, 32)
    assert torch.equal(right.part("scales")[:, 0], weight.part("scales")[:, 0])


@pytest.mark.parametrize(("recipe", "dim"), [("vptq", 0), ("vptq-everything", 0), ("vptq-everything", 1)])
def test_a_codebook_split_that_cannot_be_exact_names_sizes_that_can(recipe, dim):
    weight = drawn(recipe, 200, 200)
    if dim == 1:
        with pytest.raises(ValueError, match="permuted, so no split along K is exact"):
            qsdk.split(weight, [70, 130], dim)
        format = dataclasses.replace(weight.format, permuted=False)
        weight = qsdk.QuantizedWeight(format, weight.tensors, weight.dtype)
    with pytest.raises(ValueError, match="nearest sizes that can are") as refusal:
        qsdk.split(weight, [99, 101], dim)
    nearest = ast.literal_eval(str(refusal.value).rpartition("are ")[2])
    assert len(nearest) == 2 and abs(nearest[0] - 99) <= 33
    assert_round_trip(weight, nearest, dim)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_stack_splits_along_any_dimension(dim):
    weight = qsdk.quantize(torch.randn(5, 70, 100))
    pieces = qsdk.split(weight, 3 if dim == 0 else 48, dim)
    assert torch.equal(torch.cat([qsdk.dequantize(piece) for piece in pieces], dim), qsdk.dequantize(weight))
    assert torch.equal(qsdk.dequantize(qsdk.join(pieces, dim)), qsdk.dequantize(weight))


def test_weights_with_their_own_orders_join_along_k_and_not_along_n():
    weights = [drawn("gptq", 70, 128, seed=seed) for seed in (1, 2)]
    assert torch.equal(values(qsdk.join(weights, 1)), torch.cat([values(weight) for weight in weights], 1))
    with pytest.raises(ValueError, match="permutation tensors differ"):
        qsdk.join(weights, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: qsdk.split(w, [3, 4]), "add up to 7"),
        (lambda w: qsdk.split(w, 0), "positive integer"),
        (lambda w: qsdk.split(w, 4, dim=2), "out of range"),
        (lambda w: qsdk.join([]), "at least one"),
        (lambda w: qsdk.join([w, drawn("nf4", 8, 32)]), "may differ only along"),
        (lambda w: qsdk.join([w, drawn("int4", 8, 64)], 1), "cannot share one format"),
        (lambda w: qsdk.join([w, drawn("vptq", 8, 64)], 1), "cannot share one format"),
    ],
)
def test_a_bad_request_is_named(call, message):
    with pytest.raises(qsdk.QsdkError, match=message):
        call(drawn("nf4", 8, 64))


def test_weights_with_other_activations_join_only_their_like():
    plain, fast = (qsdk.prepare(qsdk.quantize(torch.randn(64, 64)), activations=kind) for kind in ("float", "int8"))
    assert qsdk.join([fast, fast]).format.activations == "int8"
    with pytest.raises(qsdk.QsdkError, match="activations float and int8"):
        qsdk.join([plain, fast])
