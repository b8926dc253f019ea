"""What `generate` cannot answer gets one line that names the cause."""

import json

import pytest
import torch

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


@downloads
@pytest.mark.slow
def test_flan_t5_whose_file_has_a_head_of_its_own_answers():
    prompt = "translate English to German: How old are you?"
    assert run_qsdk("generate", "google/flan-t5-small", "--prompt", prompt).stdout.startswith("Wie ")
