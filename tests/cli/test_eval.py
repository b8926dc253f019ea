import gzip
import json
import math

import pytest
import torch
import torch.nn.functional as F

import qsdk
from qsdk._bench import quality
from qsdk._files import read_text
from support import save_with_letters, tiny_llama, tiny_moe
from writers import gptq, save_model

LETTERS = "abcdefghijklmnopqrstuvwxyz "
TEXT = ("the quick brown fox jumps over the lazy dog " * 3)[:128]


@pytest.fixture
def dense(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8-sig")
    return save_with_letters(tiny_llama(initializer_range=0.2), tmp_path / "dense")


@torch.no_grad()
def test_the_figures_are_those_of_the_definitions(qsdk_command, dense, tmp_path):
    (packed := qsdk.load_pretrained(dense, quantize="int3")).save_pretrained(out := tmp_path / "[red]packed")
    command = ("eval", out, dense, "--against", dense, "--text", tmp_path / "text.txt", "--context", 64)
    report = json.loads(qsdk_command(*command, "--json")[1])
    _, row, itself = report["models"]
    ids = torch.tensor([*map(LETTERS.index, TEXT)]).view(2, 64)
    ours, theirs = (m(ids).logits[:, :-1].flatten(0, 1).log_softmax(-1) for m in (packed, qsdk.load_pretrained(dense)))
    assert row["perplexity"]["mean"] == pytest.approx(packed(ids, labels=ids).loss.exp().item(), 1e-4)
    assert row["kl"]["mean"] == pytest.approx(
        F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(), 1e-3
    )
    assert row["top1"]["mean"] == pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean().item())
    assert (itself["kl"]["mean"], itself["top1"]["mean"], itself["bits_per_weight"], report["tokens"]) == (
        0,
        1,
        32,
        126,
    )
    assert row["bits_per_weight"] == json.loads(qsdk_command("inspect", out, "--json")[1])["bits_per_weight"]
    assert row["file_bytes"] == (out / "model.safetensors").stat().st_size
    table = qsdk_command(*command)[1]
    assert "[red]packed" in table and f"{row['kl']['mean']:.4f} +- {row['kl']['error']:.4f}" in table


def test_the_error_allows_for_neighbours_being_alike():
    apart = torch.randn(4096)
    assert quality._estimate([apart]).error == pytest.approx(1 / 64, rel=0.3)
    assert quality._estimate([apart[:256].repeat_interleave(16)]).error == pytest.approx(1 / 16, rel=0.3)


def test_another_librarys_file_is_measured_on_the_default_text(qsdk_command, dense, tmp_path):
    save_model(tmp_path / "gptq", gptq)
    report = json.loads(qsdk_command("eval", tmp_path / "gptq", "--tokenizer", dense, "--tokens", 64, "--json")[1])
    (row,) = report["models"]
    assert row["format"] == "gptq" and 1 < row["perplexity"]["mean"] < math.inf and "kl" not in row


def test_models_that_cannot_be_compared_get_no_figures(qsdk_command, dense, tmp_path):
    (tmp_path / "short.txt").write_text("abc")
    tiny_llama(vocab_size=100).save_pretrained(tmp_path / "smaller")
    tiny_moe("mixtral").model.save_pretrained(tmp_path / "bare")
    (broken := tiny_llama()).model.norm.weight.data[:] = 3e38
    broken.save_pretrained(tmp_path / "broken")
    for arguments, words in (
        ((save_with_letters(tiny_llama(), tmp_path / "other", LETTERS[::-1]),), "different vocabularies"),
        ((tmp_path / "smaller",), "100 tokens in its vocabulary"),
        ((tmp_path / "bare",), "causal language models"),
        ((tmp_path / "broken",), "broken: the model's logits are NaN"),
        ((dense, "--text", tmp_path / "short.txt"), "too short"),
    ):
        status, text = qsdk_command("eval", *arguments, "--against", dense, "--tokens", 64)
        assert status == 1 and words in text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"{TEXT}é".encode()[:-1], "unexpected end of data"),
        (f"{TEXT}é {TEXT}".encode("cp1252"), "at the byte 0xe9"),
        (gzip.compress(TEXT.encode(), mtime=0), "invalid start byte"),
        (TEXT.encode("utf-16"), "invalid start byte"),
        (TEXT.encode("utf-16-le"), "zero bytes"),
    ],
    ids=["cut", "cp1252", "gzip", "utf-16", "utf-16-le"],
)
def test_a_file_that_is_not_utf_8_is_neither_scored_nor_calibrated_on(data, cause, qsdk_command, dense, tmp_path):
    (file := tmp_path / "odd.txt").write_bytes(data)
    for command in (("eval", dense, "--text", file), ("convert", dense, tmp_path / "out", "--calibration", file)):
        status, text = qsdk_command(*command)
        assert status == 1 and "odd.txt is not UTF-8 text" in text and cause in text


@pytest.mark.parametrize(("start", "end"), [("", "\r\n"), ("\ufeff", "\r"), ("\ufeff", "\n")])
def test_a_bom_and_any_line_ends_read_as_a_clean_file(start, end, tmp_path):
    (file := tmp_path / "lines.txt").write_bytes(f"{start}café{end}two{end}".encode())
    assert read_text(file) == "café\ntwo\n"
