"""A checkpoint that goes straight to the engine gives what it gives through transformers."""

import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

import qsdk
from chatting import TEMPLATE, chat_model, chat_tokenizer, save_chat_model, user
from families import FAMILIES, IDS, TOWERS, build, greedy, packed
from qsdk._chat.rendering import render
from qsdk._chat.tokenizer import QWEN2_WORDS, Tokenizer
from qsdk._checkpoints.reading import open_model
from qsdk._integrations.transformers.tokenizer import quick_tokenizer
from qsdk._llm.direct import Direct
from support import ROOT, run_python

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.native
FILES = sorted((ROOT / "tests" / "data" / "gguf").glob("*.gguf"))


def goes_direct(path):
    return Direct.of(open_model(path), None) is not None


def assert_same_both_ways(path, **options):
    llms = qsdk.LLM(path, **options), qsdk.LLM(qsdk.load_pretrained(path, **options))
    ours, theirs = (llm.generate((IDS[:2, :30] % 32).tolist(), greedy(3, logprobs=-1)) for llm in llms)
    assert [result.outputs for result in ours] == [result.outputs for result in theirs]
    facts = [(llm.max_model_len, llm._service.stops, llm.get_default_sampling_params()) for llm in llms]
    assert facts[0] == facts[1]


def edit(file, drop=(), **changes):
    values = {key: value for key, value in json.loads(file.read_text()).items() if key not in drop}
    file.write_text(json.dumps(values | changes))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_folder_of_each_family(family, tied, tmp_path):
    packed(family, tie_word_embeddings=tied).save_pretrained(tmp_path)
    assert goes_direct(tmp_path)
    assert_same_both_ways(tmp_path, **{"dtype": "bfloat16"} if tied else {})


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_gguf_file_of_each_family(file, qsdk_command, tmp_path):
    assert goes_direct(file) == (not file.stem.endswith("dense"))  # their experts are dense
    if file.stem.startswith("deepseek"):  # which is not written as GGUF
        qsdk_command("convert", file, tmp_path / "own", "--tokenizer", "none")
        file = tmp_path / "own"
    else:
        file = qsdk.export(file, tmp_path / "own.gguf", quantize="int8", tokenizer="none")
    assert goes_direct(file)
    assert_same_both_ways(file)


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize("tied", [False, True])
def test_a_folder_with_a_tower(family, tied, tmp_path):
    packed(family, tie_word_embeddings=tied).save_pretrained(tmp_path)
    assert goes_direct(tmp_path)
    assert_same_both_ways(tmp_path)


def test_gemma_4_as_it_was_published(tmp_path):
    """Its config names the sizes of its wide heads, and it has keys for the blocks that share those of others."""
    build("gemma4").save_pretrained(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    edit(tmp_path / "config.json", text_config=text | {"global_head_dim": 32, "num_global_key_value_heads": None})
    file = tmp_path / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(file).items()}
    idle = {
        name.replace("layers.1.", "layers.3."): t.clone() for name, t in tensors.items() if "1.self_attn.k_" in name
    }
    save_file(tensors | idle, file)
    assert len(idle) == 2 and goes_direct(tmp_path)
    assert_same_both_ways(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_that_lacks_any_one_key_is_read_as_transformers_reads_it_or_left_to_it(family, tmp_path):
    packed(family).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    whole = (file := tmp_path / "config.json").read_text()
    for key in json.loads(whole).keys() - {
        "quantization_config",
        "pad_token_id",
    }:  # the usual padding is outside a tiny model
        edit(file, drop=[key])
        if goes_direct(tmp_path):
            assert_same_both_ways(tmp_path)
        file.write_text(whole)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
        {**LLAMA3, "original_max_position_embeddings": 16},
    ],
)
def test_a_dense_folder_with_the_older_spelling_of_a_rope(scaling, tmp_path):
    build().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", ["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
    assert goes_direct(tmp_path)
    assert_same_both_ways(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "gpt_oss", "olmo2", "deepseek_v3"])
def test_a_tensor_that_is_missing_or_of_another_shape_never_goes_direct(family, tmp_path):
    packed(family, num_hidden_layers=2).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(file).items()}
    for name in (name for name in open_model(tmp_path).dense if "layers.0" not in name):
        for changed in ({key: t for key, t in tensors.items() if key != name}, tensors | {name: tensors[name][1:]}):
            save_file(changed, file)
            assert not goes_direct(tmp_path), name
    with pytest.raises(qsdk.QsdkError, match="has shape"):
        qsdk.LLM(tmp_path)


def test_a_mapped_file_may_be_replaced_but_writing_into_it_stops_the_model(tmp_path):
    for name in ("first", "second", "other"):
        packed().save_pretrained(tmp_path / name)
    first, second, other = (tmp_path / name / "model.safetensors" for name in ("first", "second", "other"))
    kept = qsdk.LLM(first.parent, enable_prefix_caching=False)
    expected = kept.generate([3, 4], greedy())[0].outputs
    os.utime(second, (1, 1))  # some file systems keep the time only to the second
    spoiled = qsdk.LLM(second.parent)
    shutil.copyfile(other, second)
    other.replace(first)
    assert kept.generate([3, 4], greedy())[0].outputs == expected
    with pytest.raises(qsdk.QsdkError, match="was written to"):
        spoiled.generate([3, 4], greedy())


def test_saving_over_a_running_models_folder_leaves_it_running(tmp_path):
    packed().save_pretrained(tmp_path)
    expected = (llm := qsdk.LLM(tmp_path, enable_prefix_caching=False)).generate([3, 4], greedy())[0].outputs
    packed().save_pretrained(tmp_path)
    assert llm.generate([3, 4], greedy())[0].outputs == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_llm_and_the_commands_answer_without_importing_transformers(kind, tmp_path):
    save_chat_model(path := tmp_path / "model")
    if kind == "gguf":
        path = qsdk.export(chat_model(tokenizer := chat_tokenizer()), tmp_path / "own.gguf", tokenizer=tokenizer)
    program = f"""
import sys, torch, qsdk, qsdk_command
params = qsdk.SamplingParams(structured_outputs={{"choice": ["hen"]}})
print(qsdk.LLM({str(path)!r}).chat([{user("the")}], params)[0].outputs[0].text)
sys.argv = ["qsdk", "generate", {str(path)!r}, "--prompt", "the", "--max-new-tokens", "2", "--threads", "3"]
try:
    qsdk_command.main()
finally:
    print("transformers" in sys.modules, torch.get_num_threads())
"""
    lines = run_python("-c", program).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("hen", "False 3")


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_folders_tokenizer_is_that_of_transformers(kind, tmp_path):
    chat_tokenizer(kind).save_pretrained(tmp_path)
    ours, theirs = quick_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert isinstance(ours, Tokenizer) and ours.chat_template == TEMPLATE and len(ours) == len(theirs)
    assert (ours.special_tokens_map, ours.eos_token_id) == (theirs.special_tokens_map, theirs.eos_token_id)
    for text in ("", " the  user\n12 é", "a<|im_end|> hen"):
        tokens = theirs(text).input_ids
        assert ours(text).input_ids == tokens
        assert ours.decode(tokens) == theirs.decode(tokens)
        assert ours.decode(tokens, skip_special_tokens=True) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast", "LlamaTokenizer"])
@pytest.mark.parametrize("rule", ["digits", "qwen2"])
def test_an_older_folders_text_is_split_as_transformers_splits_it(kind, rule, tmp_path):
    t, text = pytest.importorskip("tokenizers"), "the   12 user's\n\n345 e\u0301"
    words, steps = t.Tokenizer(t.models.BPE()), t.pre_tokenizers
    words.pre_tokenizer = steps.ByteLevel(False, use_regex=False)  # so that merges cross every split
    words.train_from_iterator([text, "  ", "\n\n"], t.trainers.BpeTrainer(special_tokens=["<|endoftext|>"]))
    first = steps.Digits(True) if rule == "digits" else steps.Split(t.Regex(QWEN2_WORDS), "isolated")
    words.pre_tokenizer = steps.Sequence([first, steps.ByteLevel(False, use_regex=rule == "digits")])
    words.normalizer = t.normalizers.NFC() if rule == "qwen2" else None
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    ours, theirs = quick_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours(text).input_ids == theirs(text).input_ids
    usual = {"digits": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer"}[rule]
    assert isinstance(ours, Tokenizer) == (kind in (usual, "PreTrainedTokenizerFast"))


@pytest.mark.parametrize(
    "changes",
    [
        {"pad_token": "<new>"},
        {"extra_special_tokens": ["<new>"]},
        {"added_tokens_decoder": {"900": {"content": "<new>"}}},
    ],
)
def test_a_token_that_only_the_settings_have_is_not_lost(changes, tmp_path):
    chat_tokenizer().save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", **changes)
    assert len(quick_tokenizer(tmp_path)("<new>", add_special_tokens=False).input_ids) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ dict.clear(messages[0]) }}",
        "{% set n = namespace(__html__=messages.clear) %}{{ n | e }}",
        "{% set n = namespace() %}{% set n.__html__ = lipsum %}{{ n | e }}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = source
    with pytest.raises(pytest.importorskip("jinja2").TemplateError):
        render(tokenizer, [user("a")])
