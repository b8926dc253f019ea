import gzip
import json
import math

import pytest
import torch
import torch.nn.functional as F

import qsdk
from qsdk._bench import quality, vectors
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


@pytest.mark.native
def test_int8_activations_and_an_int8_cache_each_add_error_and_the_dense_model_has_neither(
    qsdk_command, dense, tmp_path
):
    qsdk.load_pretrained(dense, quantize="int8").save_pretrained(out := tmp_path / "packed")

    def measured(*options):
        command = "eval", out, "--against", dense, "--text", tmp_path / "text.txt", "--context", 64, "--json"
        measure, row = json.loads(qsdk_command(*command, *options)[1])["models"]
        return measure["perplexity"]["mean"], row["kl"]["mean"]

    (perplexity, plain), (_, exact) = measured(), measured("--kv-cache-dtype", "float32")
    assert exact == pytest.approx(plain, rel=0.01)
    for options in (("--kv-cache-dtype", "int8"), ("--activations", "int8")):
        same, divergence = measured(*options)
        assert same == perplexity and 1.2 * plain < divergence < 20 * plain
    assert "did you mean 'int8'" in qsdk_command("eval", out, "--kv-cache-dtype", "int9")[1]


@torch.no_grad()
def test_embedding_models_are_judged_by_their_vectors_and_neighbours(qsdk_command, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=27, initializer_range=0.2, **sizes)).eval()
    (save_with_letters(model, dense := tmp_path / "dense") / "1_Pooling").mkdir()
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (dense / "modules.json").write_text(json.dumps(modules))
    (dense / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    qsdk_command("convert", dense, out := tmp_path / "packed", "--scheme", "int3")
    _, row, itself = json.loads(qsdk_command("eval", out, dense, "--against", dense, "--json")[1])["models"]

    words, packed = transformers.AutoTokenizer.from_pretrained(dense), qsdk.load_pretrained(out)
    ids = [torch.tensor([words.encode(text)]) for text in vectors.passages(quality.default_text(), 4096, 512)]
    ours, theirs = (torch.cat([each(text)[0].mean(1) for text in ids]) for each in (packed, model))
    assert row["cosine"]["mean"] == pytest.approx(F.cosine_similarity(ours, theirs).mean().item(), 1e-5)
    assert 0.2 < row["neighbours"]["mean"] < itself["neighbours"]["mean"] == 1
    assert "same neighbours" in qsdk_command("eval", out, "--against", dense)[1]
    assert "pass --against" in qsdk_command("eval", out)[1]


def test_the_error_allows_for_neighbours_being_alike():
    apart = torch.randn(4096)
    assert quality.estimate([apart]).error == pytest.approx(1 / 64, rel=0.3)
    assert quality.estimate([apart[:256].repeat_interleave(16)]).error == pytest.approx(1 / 16, rel=0.3)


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
