"""One weight, against the inputs that it is given."""

import dataclasses

import pytest
import torch

import qsdk
from qsdk._calibration import budget, outputs
from qsdk._calibration.columns import take_turns
from qsdk._calibration.feedback import quantize_against
from qsdk._calibration.hessians import Hessian, hessians
from qsdk._calibration.sensitivity import Sensitivity
from qsdk._models.plan import Choice, Step
from qsdk._spec.schemes import GGML_SCHEMES, SCHEMES, scheme_format


def correlated(rows, k):
    """From one distribution, whatever the seed."""
    mixing = torch.randn(8, k, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, 8) @ mixing + 0.3 * torch.randn(rows, k)


def calibrated(dense, call, scheme="nf4", sensitivity=None, **options):
    format = scheme_format(tuple(dense.shape[-2:]), scheme, **options)
    format = dataclasses.replace(format, experts=len(dense) * (dense.dim() == 3))
    found = hessians(Step(("w",), format, dense.dtype), [call], sensitivity or Sensitivity())
    return quantize_against(dense, found, format)


def loss(weight, dense, x):
    return (x @ (qsdk.dequantize(weight).float() - dense.float()).mT).square().sum()


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *((scheme, {}) for scheme in SCHEMES),
        *(("int4", {"group_size": size}) for size in (-1, 7, 64)),
        *((scheme, {"symmetric": False}) for scheme in ("int2", "int4", "int8")),
    ],
)
def test_every_format_halves_its_error_on_new_inputs_and_stays_the_same_format(scheme, options):
    dense, unseen = torch.randn(70, 104), correlated(500, 104)
    weight, plain = (
        calibrated(dense, (correlated(2000, 104),), scheme, **options),
        qsdk.quantize(dense, scheme, **options),
    )
    assert weight.format == plain.format and loss(weight, dense, unseen) < 0.5 * loss(plain, dense, unseen)


@pytest.mark.parametrize("scheme", ["int2", "nf4", "int6"])
def test_scales_of_eight_bits_lose_little(scheme):
    dense, x = torch.randn(70, 104) * torch.linspace(1, 4, 104), correlated(2000, 104)
    dense[0] = 0
    format = dataclasses.replace(scheme_format((70, 104), scheme), super_size=64)
    lean = quantize_against(dense, hessians(Step(("w",), format, dense.dtype), [(x,)], Sensitivity()), format)
    assert loss(lean, dense, x) < 1.1 * loss(calibrated(dense, (x,), scheme), dense, x)


def test_the_turns_keep_groups_whole_and_price_any_error_exactly():
    x, error = correlated(300, 40).double(), torch.randn(40).double()
    turns = take_turns(Hessian(hessian := x.T @ x), 16)
    assert (turns.columns // 16).unique_consecutive().tolist() == turns.groups
    assert torch.isclose(turns.prices @ (error[turns.columns] @ turns.carry).square(), error @ hessian @ error)


@pytest.mark.native
@pytest.mark.parametrize("scheme", GGML_SCHEMES)
def test_each_of_ggmls_types_halves_its_error_too(scheme):
    dense, unseen = torch.randn(70, 512), correlated(500, 512)
    weight, plain = calibrated(dense, (correlated(4000, 512),), scheme), qsdk.quantize(dense, scheme)
    assert weight.format == plain.format and loss(weight, dense, unseen) < 0.5 * loss(plain, dense, unseen)


def test_columns_that_are_rounded_together_stay_in_order_and_are_priced_as_if_apart():
    x = correlated(300, 64).double()
    turns, hessian = take_turns(Hessian(x.T @ x), 16, together=8), x.T @ x
    assert torch.equal(turns.columns.view(-1, 8) % 8, torch.arange(8).expand(8, 8))
    assert torch.equal(turns.carry[8:16, 8:16], torch.eye(8).double())
    # An error in one column costs its price, once all later runs have made up for it.
    ordered = hessian[turns.columns][:, turns.columns]
    left = ordered[8:16, 8:16] - ordered[8:16, 16:] @ torch.linalg.solve(ordered[16:, 16:], ordered[16:, 8:16])
    assert torch.allclose(turns.prices[8:16], left.diagonal())
    assert torch.allclose(turns.carry[:8, 8:16].T, torch.linalg.solve(ordered[8:, 8:], ordered[8:, :8])[:8])


@pytest.mark.parametrize("options", [{}, {"symmetric": False}], ids=["searched", "in torch"])
def test_rows_make_up_for_each_other_where_their_outputs_are_mixed(options):
    dense, x, format = torch.randn(300, 64), torch.randn(2000, 64), scheme_format((300, 64), "int3", **options)
    blocks, gradients = outputs.add_products(None, correlated(2000, 300)), correlated(500, 300)

    def mixed_loss(blocks):
        found = hessians(Step(("w",), format, dense.dtype), [(x,)], Sensitivity())
        return (gradients @ (qsdk.dequantize(quantize_against(dense, found, format, blocks)) - dense)).square().sum()

    assert mixed_loss(blocks) < 0.6 * mixed_loss(None)


@pytest.mark.parametrize("options", [{}, {"symmetric": False}], ids=["searched", "in torch"])
def test_rows_that_take_turns_shrink_far_less(options):
    dense, x, format = torch.randn(256, 256), correlated(2000, 256), scheme_format((256, 256), "int2", **options)

    def size(blocks):
        found = hessians(Step(("w",), format, dense.dtype), [(x,)], Sensitivity())
        return (qsdk.dequantize(quantize_against(dense, found, format, blocks)) * dense).sum() / dense.square().sum()

    in_turn = size(outputs.add_products(None, correlated(2000, 256)))
    assert 0 < 1 - in_turn < 0.65 * (1 - size(None))


def test_rows_whose_outputs_are_not_mixed_take_no_turns():
    assert outputs.stages(outputs.add_products(None, torch.randn(8000, 300))) is None
    assert outputs.stages(outputs.add_products(None, torch.zeros(10, 300))) is None


def test_a_budget_expects_much_of_rows_that_are_mixed_but_no_more_than_they_give():
    dense, x, format = torch.randn(256, 256), torch.randn(2000, 256), scheme_format((256, 256), "int4")
    blocks, gradients = outputs.add_products(None, correlated(4000, 256)), correlated(2000, 256)

    def mixed_loss(blocks):
        weight = quantize_against(dense, [Hessian(x.T @ x)], format, blocks)
        return (gradients @ (qsdk.dequantize(weight) - dense)).square().sum()

    rows = blocks[0].diagonal()
    assert mixed_loss(blocks) / mixed_loss(None) < outputs.stages(blocks).kept @ rows / rows.sum() < 0.15


def test_a_budget_expects_less_of_those_rows_where_few_bits_shrink_them():
    dense, x = torch.randn(256, 256), torch.randn(2000, 256)
    choices = tuple(Choice(scheme_format((256, 256), scheme), 0) for scheme in ("int2", "int6"))
    step, mixed = Step(("w",), choices[0].format, dense.dtype, choices=choices), correlated(4000, 256)
    alone, in_turn = (
        budget.costs(step, dense, [Hessian(x.T @ x)], Sensitivity(rows=mixed.square().sum(0), outputs=blocks))
        for blocks in (None, outputs.add_products(None, mixed))
    )
    narrow, wide = in_turn / alone
    assert 2 * wide < narrow < 1


def test_correlations_that_only_repeated_tokens_show_do_no_harm_on_other_tokens():
    dense, anything = torch.randn(64, 256), torch.eye(256)
    repeated = torch.randn(200, 256).repeat_interleave(40, 0)
    assert loss(calibrated(dense, (repeated,)), dense, anything) < 1.03 * loss(qsdk.quantize(dense), dense, anything)


def test_huge_columns_that_follow_each_other_make_up_for_each_other_in_spite_of_the_ridge():
    def inputs(rows):
        x = torch.randn(rows, 256)
        x[:, ::32] += 100 * torch.randn(rows, 1)
        return x

    dense, unseen, seen = torch.randn(64, 256), inputs(500), inputs(100).repeat_interleave(4, 0)
    assert loss(calibrated(dense, (seen,)), dense, unseen) < 0.15 * loss(qsdk.quantize(dense), dense, unseen)


def test_data_that_is_sorted_by_kind_is_trusted_as_if_it_were_mixed():
    dense, x = torch.randn(64, 96), torch.cat([correlated(1000, 96), correlated(1000, 96).flip(1)])
    assert loss(calibrated(dense, (x,)), dense, x) < 1.1 * loss(calibrated(dense, (x[torch.randperm(2000)],)), dense, x)


@pytest.mark.parametrize("together", [1, 8])
def test_the_ridge_is_no_part_of_a_columns_price(together):
    energies = torch.rand(64) + 0.1
    turns = take_turns(Hessian(energies.diag(), ridge=5), 16, together)
    assert torch.allclose(turns.prices, energies[turns.columns], atol=1e-5)


def test_a_hessian_that_rounding_left_indefinite_still_gives_turns():
    hessian = torch.ones(64, 64) - 0.01 * torch.eye(64)
    assert (take_turns(Hessian(hessian), 32).prices > 0).all()


DEGENERATE = {
    "dead columns": lambda: correlated(500, 96) * (torch.arange(96) % 3 > 0),
    "one row": lambda: correlated(1, 96),
    "one row many times": lambda: correlated(1, 96).expand(5000, 96),
    "equal columns": lambda: torch.randn(5000, 1).expand(5000, 96),
    "one huge column": lambda: correlated(500, 96) * torch.tensor([1e6] + [1] * 95),
    "zeros": lambda: torch.zeros(50, 96),
    "tiny": lambda: correlated(500, 96) * 1e-21,
    "squares overflow": lambda: correlated(500, 96) * 1e25,
}


@pytest.mark.parametrize("kind", DEGENERATE)
def test_poor_data_leaves_the_weight_close_to_the_dense_one(kind):
    dense, anything = torch.randn(64, 96), torch.eye(96)
    assert loss(calibrated(dense, (DEGENERATE[kind](),)), dense, anything) < 2 * loss(
        qsdk.quantize(dense), dense, anything
    )


@pytest.mark.parametrize("scheme", ["nf4", "int3", "mxfp4"])
def test_zero_groups_and_the_ends_of_a_dtypes_range_stay_finite(scheme):
    dense = torch.randn(64, 96)
    dense[:8], dense[:, :32] = 0, 0
    for weight in (dense.half(), (dense / dense.abs().max() * 65000).half()):
        values = qsdk.dequantize(calibrated(weight, (correlated(500, 96),), scheme))
        assert values.isfinite().all() and not values[:8].any()


def test_tokens_count_by_their_sensitivity():
    dense, dear, cheap = torch.randn(64, 96), correlated(1000, 96), 3 * torch.randn(1000, 96)
    call, known = (torch.cat([dear, cheap]),), Sensitivity([torch.ones(1000), torch.zeros(1000)])
    assert loss(calibrated(dense, call, sensitivity=known), dense, dear) < 0.7 * loss(
        calibrated(dense, call), dense, dear
    )


def test_experts_that_few_tokens_or_none_reach_gain_from_the_tokens_of_the_others():
    dense, chosen, unseen = torch.randn(4, 64, 96), torch.tensor([[0, 1]] * 1997 + [[0, 2]] * 3), correlated(500, 96)
    weight, plain = calibrated(dense, (correlated(2000, 96), chosen)), qsdk.quantize(dense)
    assert all(
        loss(weight.expert(e), dense[e], unseen) < 0.5 * loss(plain.expert(e), dense[e], unseen) for e in range(4)
    )


def test_experts_with_inputs_of_their_own_go_by_those_alone():
    dense, chosen = torch.randn(3, 64, 96), torch.tensor([[0, 1]] * 1000)
    x = torch.stack([correlated(1000, 96), correlated(1000, 96).flip(1)], 1)
    weight, plain = calibrated(dense, (x, chosen)), qsdk.quantize(dense)
    assert all(
        loss(weight.expert(e), dense[e], x[:, e]) < 0.5 * loss(plain.expert(e), dense[e], x[:, e]) for e in (0, 1)
    )
    assert torch.equal(qsdk.dequantize(weight.expert(2)), qsdk.dequantize(plain.expert(2)))


def test_a_few_tokens_with_massive_activations_keep_their_outputs_at_little_cost_to_the_rest():
    dense, x, format = torch.randn(64, 512), torch.randn(4000, 512), scheme_format((64, 512), "int4")
    x[::200] = 10 * torch.randn(512)
    massive, rest, step = x[:1], torch.randn(2000, 512), Step(("w",), format, dense.dtype)
    capped, whole = (
        quantize_against(dense, hessians(step, [(x,)], Sensitivity(), with_excess=excess), format)
        for excess in (False, True)
    )
    assert loss(whole, dense, massive) < 0.2 * loss(capped, dense, massive)
    assert loss(whole, dense, rest) < 1.1 * loss(capped, dense, rest)
