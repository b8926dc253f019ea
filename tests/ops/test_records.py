"""Every operator's record says what its torch op does."""

import pytest
import torch

import qsdk
from qsdk._conformance.recipes import make_weight, recipe_format
from qsdk._ops.operators import OPERATORS

each = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def operands(operator):
    """Drawn by their names in the schema. A new kind of operand needs a line here."""
    stack = (5,) * ("experts" in operator.operands)
    drawn = {
        "WEIGHT": qsdk.quantize(torch.randn(*stack, 70, 40)),
        "x": torch.randn(2, 3, 40, requires_grad=True),
        "grad": torch.randn(2, 3, 70, requires_grad=True),
        "bias=None": torch.randn(*stack, 70, requires_grad=True),
        "experts": torch.randint(0, 5, (2, 3)),
        "indices": torch.tensor([[1, 69]]),
        "dtype": torch.float16,
    }
    return [drawn[operand.split()[-1]] for operand in operator.operands.split(", ")]


def is_weight(operand):
    return isinstance(operand, qsdk.QuantizedWeight)


def arguments(given):
    return tuple(a for o in given for a in ([list(o.tensors.values()), o.format.text] if is_weight(o) else [o]))


@each
def test_the_op_gives_its_oracles_result_and_gradients_in_its_shape(operator, backend):
    given = operands(operator)
    got = getattr(torch.ops.qsdk, operator.name)(*arguments(given))
    expected = operator.oracle(*(qsdk.dequantize(operand) if is_weight(operand) else operand for operand in given))
    assert got.shape == operator.shape(*given)
    torch.testing.assert_close(got, expected)
    if operator.transpose:
        inputs, grad = [o for o in given if getattr(o, "requires_grad", False)], torch.randn_like(got)
        torch.testing.assert_close(*(torch.autograd.grad(result, inputs, grad) for result in (got, expected)))


@each
def test_torch_accepts_the_op(operator):
    checks = torch.library.opcheck(getattr(torch.ops.qsdk, operator.name), arguments(operands(operator)))
    assert set(checks.values()) == {"SUCCESS"}


def test_the_embedding_op_refuses_a_codebook_weight():
    weight = make_weight("vptq", recipe_format("vptq", 16, 32), "random", 0)
    with pytest.raises(ValueError, match="an embedding takes one grouped weight"):
        torch.ops.qsdk.embedding(
            torch.zeros(1).long(), list(weight.tensors.values()), weight.format.text, torch.float32
        )
