import pytest

import qsdk
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from support import ROOT
from writers import rewrite_gguf

pytest.importorskip("gguf")
transformers = pytest.importorskip("transformers")
TEMPLATE = "{% for message in messages %}{{ bos_token }}{{ message.content }}<|end|>{% endfor %}"
PIECES = ["<unk>", "<s>", "</s>", "<|end|>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]


def file_with(folder, name="gemma3", **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}
    return rewrite_gguf(ROOT / "tests" / "data" / "gguf" / f"{name}.gguf", folder, keys)


def of_pieces(folder, **keys):
    scores, types = [0.0] * 10 + [-2.0, -1.0, -3.0], [2, 3, 3, 3, 6, 6] + [1] * 7
    return file_with(folder, model="llama", tokens=PIECES, scores=scores, token_type=types, **keys)


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "abc", ["<s>", "▁a", "bc"]),
        ({"add_space_prefix": False}, "ab é", ["<s>", "ab", "▁", "<0xC3>", "<0xA9>"]),
        ({"add_bos_token": False, "add_eos_token": True}, "b", ["▁", "b", "</s>"]),
    ],
)
def test_the_best_scored_pieces_are_joined_first(keys, text, expected, tmp_path):
    tokenizer = load_tokenizer(of_pieces(tmp_path, **keys))
    ids = tokenizer(text).input_ids
    assert [PIECES[number] for number in ids] == expected and tokenizer.decode(ids, skip_special_tokens=True) == text


def test_phi_3s_markers_take_the_space_after_them(tmp_path):
    assert load_tokenizer(of_pieces(tmp_path, name="phi3"))("<|end|>\n a").input_ids == [1, 3, 12]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("gpt-2", "aB 1111"), ("qwen2", "aB 1 1 1 1"), ("llama-bpe", "<s> aB 111 1"), ("gpt-4o", "a B 11 1 1")],
)
def test_each_family_splits_text_in_its_own_way(pre, expected, tmp_path):
    tokens, merges = ["<s>", "a", "B", "1", "aB", "11", "1111", "111"], ["a B", "1 1", "11 11"]
    file = file_with(tmp_path, model="gpt2", pre=pre, tokens=tokens, merges=merges, bos_token_id=0)
    assert [tokens[number] for number in load_tokenizer(file)("aB1111").input_ids] == expected.split()


def test_a_converted_model_keeps_its_tokenizer_and_chat_template(tmp_path, qsdk_command):
    assert qsdk_command("convert", of_pieces(tmp_path), tmp_path / "out")[0] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "abc"}])["input_ids"] == [1, 12, 11, 3]


def test_a_list_of_the_wrong_length_is_named(tmp_path):
    with pytest.raises(qsdk.QsdkError, match=r"tokenizer\.ggml\.scores"):
        load_tokenizer(file_with(tmp_path, model="llama", tokens=PIECES, scores=[1.0]))
