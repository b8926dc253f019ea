import json
import logging
import signal

import pytest
import torch

import qsdk
from support import relative_error, run_python, run_qsdk, save_with_letters, tiny_llama
from writers import gptq, save_model

IDS = torch.arange(6).view(1, 6)


@pytest.fixture
def source(tmp_path):
    save_model(tmp_path / "source", gptq)
    return tmp_path / "source"


def test_settings_that_transformers_would_not_save_carry_over(qsdk_command, source, tmp_path):
    (source / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    assert qsdk_command("convert", source, tmp_path / "out")[0] == 0
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["temperature"] == 0.6


def test_the_destination_may_be_in_the_home_folder_or_the_current_one(qsdk_command, source, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(here)
    assert qsdk_command("convert", "~/source", "~/out")[0] == qsdk_command("convert", source, ".")[0] == 0
    assert {file.name for file in here.iterdir()} == {file.name for file in (tmp_path / "out").iterdir()} > set()


@pytest.mark.parametrize("name", ["x.gguf", "X.GGUF", "x.safetensors"])
def test_a_files_name_never_becomes_a_folder(qsdk_command, source, tmp_path, name):
    status, text = qsdk_command("convert", source, tmp_path / name)
    assert status == 1 and "writes a folder" in text and not (tmp_path / name).exists()


def test_an_adapter_and_the_models_other_files_come_along(qsdk_command, source, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(qsdk.load_pretrained(source), config)).save_pretrained(tmp_path / "adapter")
    (source / "additional_chat_templates").mkdir()
    for name in (names := ("LICENSE", "source.spm", "additional_chat_templates/tools.jinja")):
        (source / name).write_text(name)
    assert qsdk_command("convert", tmp_path / "adapter", out := tmp_path / "out")[0] == 0
    assert relative_error(qsdk.load_pretrained(out)(IDS).logits, model(IDS).logits) < 1e-6
    assert all((out / name).read_text() == name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [("convert", "dense", "new/out"), ("convert", "dense", "new/out.gguf", "--to", "gguf", "--tokenizer", "none"),
     ("eval", "dense", "--against", "dense", "--tokens", "64")],
    ids=["folder", "gguf", "eval"],
)  # fmt: skip
@pytest.mark.rotating
def test_a_disk_that_takes_no_more_gives_one_line_and_leaves_nothing(command, tmp_path):
    save_with_letters(tiny_llama(), tmp_path / "dense")
    limit = (
        "import resource as r, signal as s; s.signal(s.SIGXFSZ, s.SIG_IGN); r.setrlimit(r.RLIMIT_FSIZE, (9999,) * 2)"
    )
    program = f"{limit}; from qsdk_command import main; main()"
    settings = {"PYTHONDONTWRITEBYTECODE": 1, "TMPDIR": tmp_path}
    done = run_python("-c", program, *command, cwd=tmp_path, check=False, **settings)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and f"File too large: '{tmp_path}" in done.stderr
    assert [path.name for path in tmp_path.iterdir() if "torchinductor" not in path.name] == ["dense"]


@pytest.mark.slow
def test_a_convert_that_is_killed_outright_shows_no_model_and_can_be_run_again(source, tmp_path, qsdk_command):
    (out := tmp_path / "out").mkdir()
    die = "import os, qsdk_command, qsdk._export as e; e.Companions.save = lambda *_: os.kill(os.getpid(), 9)"
    done = run_python("-c", f"{die}; qsdk_command.main()", "convert", source, out, check=False)
    assert done.returncode == -signal.SIGKILL and all(file.name.startswith(".") for file in out.iterdir())
    assert qsdk_command("convert", source, out)[0] == 0


@pytest.mark.slow
def test_a_files_text_reaches_the_terminal_as_text(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    values = json.loads((tmp_path / "config.json").read_text())
    values["rope_parameters"]["rope_type"] = "\x1b]0;title\x07\x1b[2J"
    (tmp_path / "config.json").write_text(json.dumps(values))
    done = run_qsdk("inspect", tmp_path, check=False)
    assert "0;title" in done.stderr and not {"\x1b", "\x07"} & set(done.stdout + done.stderr)


def test_generate_stays_within_a_context_that_has_another_name(qsdk_command, tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    config = transformers.MptConfig(d_model=64, n_heads=4, n_layers=1, max_seq_len=8, vocab_size=4)
    transformers.MptForCausalLM(config).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("abcde")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    status, text = qsdk_command("generate", tmp_path, "--prompt", "a b c")
    assert status == 0 and len(text.split()) == 5
    assert "holds only 8" in qsdk_command("generate", tmp_path, "--prompt", "a " * 9)[1]
    assert "token 4, outside the vocabulary" in qsdk_command("generate", tmp_path, "--prompt", "e")[1]


def test_a_load_leaves_the_programs_logging_alone(source, monkeypatch):
    monkeypatch.setattr(logging, "setLogRecordFactory", None)
    assert qsdk.load_pretrained(source) and not logging.getLogger("transformers").handlers[0].filters


def test_a_convert_starts_no_other_process(source, tmp_path, qsdk_command, monkeypatch):
    monkeypatch.setattr("subprocess.Popen.__init__", None)
    assert qsdk_command("convert", source, tmp_path / "out")[0] == 0


@pytest.mark.parametrize(
    ("options", "scheme"),
    [(["--quantize"], "nf4"), (["--quantize", "--overwrite"], "nf4"), (["--quantize", "int3"], "int3"),
     (["--quantize=int3"], "int3"), ([], "int4")],
)  # fmt: skip
def test_quantize_takes_a_scheme_or_stands_alone(options, scheme, source, tmp_path, qsdk_command):
    assert qsdk_command("convert", source, tmp_path / "out", *options)[0] == 0
    assert qsdk.read_checkpoint(tmp_path / "out")["model.layers.0.mlp.up_proj"].format.scheme == scheme
