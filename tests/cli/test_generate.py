"""`qsdk generate`. What it cannot answer gets one line that names the cause."""

import io
import json
import sys

import pytest
import torch

from chatting import greedy_answer, save_chat_model, user
from qsdk._cli import prompt_files
from support import downloads, run_qsdk, save_with_letters, tiny_llama

tiny_models = pytest.importorskip("tiny_models").tiny_models


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("value", "words"), [(torch.nan, "model.norm.weight holds NaN"), (3e38, "logits are NaN")])
def test_a_model_whose_logits_are_no_numbers_says_why(value, words, temperature, qsdk_command, tmp_path):
    (model := tiny_llama()).model.norm.weight.data[:] = value
    save_with_letters(model, tmp_path)
    status, text = qsdk_command("generate", tmp_path, "--prompt", "abc", "--temperature", temperature)
    assert status == 1 and words in text and "\n" not in text


def test_a_prompt_that_is_not_utf_8_is_named(qsdk_command, tmp_path):
    prompt = b"caf\xe9".decode(errors="surrogateescape")
    assert qsdk_command("generate", save_with_letters(tiny_llama(), tmp_path), "--prompt", prompt) == (
        1,
        "error: --prompt is not UTF-8 text, at character 4",
    )


@pytest.mark.parametrize(
    ("kind", "words"), [("whisper", "takes input_features and not a text"), ("bert", "not generate")]
)
def test_a_model_that_takes_or_gives_no_text_is_named(kind, words, qsdk_command, tmp_path):
    status, text = qsdk_command("generate", save_with_letters(next(tiny_models(kind)), tmp_path), "--prompt", "abc")
    assert status == 1 and words in text and "\n" not in text


def test_a_folder_with_no_tokenizer_is_given_no_empty_one(qsdk_command, tmp_path):
    next(tiny_models("t5")).save_pretrained(tmp_path)
    status, text = qsdk_command("generate", tmp_path, "--prompt", "abc")
    assert status == 1 and "has no tokenizer files" in text


def test_sampling_draws_the_same_with_renormalized_logits(qsdk_command, tmp_path):
    save_with_letters(tiny_llama(vocab_size=27, eos_token_id=None), tmp_path)
    answers = []
    for renormalize in (False, True):
        (tmp_path / "generation_config.json").write_text(json.dumps({"renormalize_logits": renormalize}))
        torch.manual_seed(0)
        answers.append(qsdk_command("generate", tmp_path, "--prompt", "abc", "--temperature", 1)[1])
    assert answers[0] == answers[1] and len(set(answers[0])) > 10


@pytest.fixture
def generate(tmp_path, qsdk_command, monkeypatch):
    model, tokenizer = save_chat_model(tmp_path / "model")

    def run(*options, typed=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        return qsdk_command(
            "generate", tmp_path / "model", "--max-new-tokens", 9, "--kv-cache-dtype", "float32", *options
        )

    run.expected = lambda *messages, count=9: greedy_answer(model, tokenizer, list(messages), count)
    return run


SYSTEM = {"role": "system", "content": "be brief"}


def test_the_prompt_may_come_from_standard_input_with_a_system_message(generate):
    expected = generate.expected(SYSTEM, user("one\ntwo")) + "\n"
    assert generate("--system", "be brief", typed=b"\xef\xbb\xbfone\r\ntwo\r\n") == (0, expected)
    assert "standard input is empty" in generate()[1] and "standard input is not UTF-8" in generate(typed=b"caf\xe9")[1]


def results_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_file_of_prompts_is_answered_in_order_and_each_bad_line_is_named(generate, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "_AHEAD", 3)
    good = [
        {"id": 7, "prompt": "one", "max_tokens": 30},
        {"messages": [user("two")]},
        {"prompt": "a\u2028b", "max_tokens": 1},
    ]
    bad = [b"{", b"[]", b"{}", b'{"prompt": "caf\xe9"}', b'{"prompt": 3}', b'{"messages": ["a"]}', b"[" * 100_000]
    bad += [
        json.dumps(own).encode() for own in ({"prompt": "q" * 3000}, {"prompt": "a", "top_p": 2}, {"prompt": "refuse"})
    ]
    first, *rest = (json.dumps(own, ensure_ascii=False).encode() for own in good)
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([first, b"", *bad, *rest]))
    assert generate("--input", tmp_path / "in", "--output", tmp_path / "out", "--system", "be brief")[0] == 1
    one, *failed, two, three = results_in(tmp_path / "out")
    assert one == {**good[0], "text": generate.expected(SYSTEM, user("one"), count=30), "finish_reason": "length"}
    assert (two["text"], len(three["text"])) == (generate.expected(SYSTEM, user("two")), 1)
    causes = [
        "not JSON",
        "an object",
        "either",
        "UTF-8",
        "a string",
        "a list",
        "not JSON",
        "holds only",
        "top_p",
        "not that",
    ]
    for number, (result, cause) in enumerate(zip(failed, causes, strict=True), 3):
        assert result["error"].startswith(f"line {number}: ") and cause in result["error"] and "text" not in result


def test_ctrl_c_loses_no_finished_answer(generate, tmp_path, monkeypatch):
    lines = [
        {"prompt": "slow", "max_tokens": 2000},
        {"prompt": "quick", "max_tokens": 1},
        {"prompt": "a", "max_tokens": 2000},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))

    def interrupted(told):
        told.get()
        raise KeyboardInterrupt

    monkeypatch.setattr(prompt_files, "next_of", interrupted)
    assert generate("--input", tmp_path / "in", "--output", tmp_path / "out")[0] != 0
    slow, quick = results_in(tmp_path / "out")
    assert slow["error"] == "line 1: it was interrupted" and quick["text"] == generate.expected(user("quick"), count=1)


def test_answers_replace_no_file_unasked_and_never_their_prompts(generate, tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).write_text('{"prompt": "one"}')
    assert "already exists" in generate("--input", tmp_path / "in", "--output", tmp_path / "out")[1]
    assert "also the input" in generate("--input", tmp_path / "in", "--output", tmp_path / "in", "--overwrite")[1]
    assert generate("--input", tmp_path / "in", "--output", tmp_path / "out", "--overwrite")[0] == 0
    assert generate("--input", "-", typed=b'{"prompt": "one"}') == (0, (tmp_path / "out").read_text())


@downloads
@pytest.mark.slow
def test_flan_t5_whose_file_has_a_head_of_its_own_answers():
    prompt = "translate English to German: How old are you?"
    assert run_qsdk("generate", "google/flan-t5-small", "--prompt", prompt).stdout.startswith("Wie ")
