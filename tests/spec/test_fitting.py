import dataclasses

import pytest
import torch

import qsdk
from qsdk._conformance.recipes import RECIPES, make_weight, recipe_format
from qsdk._spec.fitting import encode, fit
from qsdk._spec.grids import Floats, Integers, Table
from qsdk._spec.packing import pack_bits, tile
from qsdk._spec.scales import ENCODINGS
from support import relative_error

each = pytest.mark.parametrize("recipe", [name for name in RECIPES if not name.startswith("vptq")])


def grid_and_table(recipe, shape):
    format = dataclasses.replace(recipe_format(recipe, *shape), permuted=False)
    if not format.table:
        return (Floats if format.float_codes else Integers)(format), None
    table = make_weight(recipe, format, "random", torch.initial_seed()).part("table")
    return Table(format, table, table.device), table


def decoded(values, grid, table, factors):
    parts = {**factors, "codes": pack_bits(encode(values, grid, factors), grid.format.bits)}
    tensors = {name: tile(part) for name, part in parts.items()}
    return qsdk.dequantize(qsdk.QuantizedWeight(grid.format, {**tensors, "table": table}, torch.float32))


@each
def test_the_two_steps_serve_every_grouped_format(recipe):
    values = torch.randn(40, 300)
    grid, table = grid_and_table(recipe, values.shape)
    levels = 7 if recipe == "int4-zero3" else 2**grid.format.bits  # it has only three below zero
    levels = 64 if grid.format.float_codes else levels  # most of its codes go on range
    assert relative_error(decoded(values, grid, table, fit(values, grid)), values) < 2.2 / levels


@each
def test_neither_step_keeps_or_changes_anything(recipe):
    values, other = torch.randn(2, 8, 64)
    (grid, _), before = grid_and_table(recipe, values.shape), values.clone()
    codes = encode(values, grid, factors := fit(values, grid))
    encode(other, grid, fit(other, grid))
    assert torch.equal(encode(values, grid, factors), codes) and torch.equal(values, before)
    assert all(torch.equal(part, factors[name]) for name, part in fit(values, grid).items())


@pytest.mark.parametrize("recipe", ["nf4", "fp4", "int3", "int4-asym", "q4_1", "q4_k", "q6_k"])
def test_important_columns_get_less_error(recipe):
    values, importance = torch.randn(64, 512), torch.ones(512)
    importance[::16] = 1000
    grid, table = grid_and_table(recipe, values.shape)
    plain, weighted, unused = (
        decoded(values, grid, table, fit(values, grid, given)) for given in (None, importance, torch.zeros(512))
    )
    assert relative_error(weighted[:, ::16], values[:, ::16]) < 0.95 * relative_error(plain[:, ::16], values[:, ::16])
    assert relative_error(unused, values) == pytest.approx(relative_error(plain, values), rel=0.01)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_scale_encoding_gives_back_what_it_can_hold(name):
    encoding, scales = ENCODINGS[name], 2.0 ** torch.arange(-14, 15)
    stored = encoding.encode(scales)
    assert stored.dtype == encoding.dtype and torch.equal(encoding.decode(stored), scales)


def test_the_e8m0_byte_that_is_no_number_is_refused():
    layer = qsdk.nn.QuantizedLinear(32, 1, scheme="mxfp4")
    with pytest.raises(qsdk.QsdkError, match="scales holds NaN"):
        layer.load_state_dict({**layer.state_dict(), "scales": torch.full_like(layer.scales, 255)})
