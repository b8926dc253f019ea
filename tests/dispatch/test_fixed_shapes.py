"""The core pads for a backend that takes only some row counts, and has a place for its tuned settings."""

import pytest
import torch

import qsdk
from qsdk.backend import NO_SLOT, Batch, Decoder, Runner, Span, read_tuned, tuned_file, write_tuned
from support import assert_product, register
from wrong_backends import Right


class Counting(Right):
    def __init__(self):
        self.rows = []

    def dequantize(self, weight, dtype):
        raise AssertionError("the whole weight was decoded")

    def matmul(self, x, weight, bias):
        self.rows.append(len(x))
        return super().matmul(x, weight, bias)


def rows_given(backend, count):
    register("chip", backend)
    weight, x, bias = qsdk.quantize(torch.randn(24, 64)), torch.randn(count, 64), torch.randn(24)
    with qsdk.use_backend("chip", strict=True):
        assert_product(qsdk.linear(x, weight, bias), x, weight, bias)
    return backend.rows


@pytest.mark.parametrize(("count", "given"), [(1, [1]), (3, [16]), (17, [32]), (200, [208])])
def test_a_declined_row_count_is_padded(count, given):
    class Picky(Counting):
        def supports(self, call):
            return call.rows == 1 or call.rows % 16 == 0 or "it takes multiples of 16 rows"

    assert rows_given(Picky(), count) == given


@pytest.mark.parametrize(("count", "given"), [(1, [1]), (2, [12]), (13, [40]), (90, [40, 40, 40])])
def test_a_product_has_only_the_row_counts_that_are_named(count, given):
    assert rows_given(type("Fixed", (Counting,), {"row_counts": (1, 12, 40)})(), count) == given


def test_a_pass_is_padded_with_tokens_that_have_no_slot():
    class Fixed(Runner):
        row_counts = (1, 4, 8)

        def compute(self, batch):
            self.batch = batch
            return batch.tokens[batch.wanted, None].float()

    runner = Fixed(Decoder(torch.zeros(9, 1), ()), [])
    spans = [Span([5, 6, 7], 15, {0: [3, 1]}), Span([8], 0, {0: [2]}, 0), Span([4], 1, {0: [4]})]
    assert runner.run(Batch(spans)).flatten().tolist() == [7, 4]
    batch = runner.batch
    assert batch.shape == (8, 4, 4, 2) and batch.starts.tolist() == [0, 3, 4, 5, 5]
    assert batch.slots(0).tolist() == [63, 16, 17, 32, 65, *[NO_SLOT] * 3]
    assert batch.table(0).tolist() == [[3, 1], [2, 0], [4, 0], [0, 0]]


def test_tuned_settings_are_kept_and_damaged_ones_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file = tuned_file("acme", "../Chip (rev. 2)")
    assert file.parent == tmp_path / "qsdk" / "acme" and read_tuned(file, dict) is None
    write_tuned(file, {"tile": 8})
    assert read_tuned(file, lambda settings: settings["tile"]) == 8
    with pytest.warns(UserWarning, match="ignoring the tuned settings"):
        assert read_tuned(file, lambda settings: settings["warps"]) is None
