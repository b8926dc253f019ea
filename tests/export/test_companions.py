"""A conversion takes along all that is no weight, and loses nothing of the source's or of the user's."""

import json

import pytest
import torch
from safetensors.torch import load_file

import qsdk
from chatting import save_chat_model
from support import downloads, relative_error, save_with_letters, tiny_llama
from writers import gptq, save_model

transformers = pytest.importorskip("transformers")
IDS = torch.arange(12).view(1, 12)
TAKEN = (
    "preprocessor_config.json", "README.md", "modules.json", "1_Pooling/config.json", "2_Dense/config.json",
    "2_Dense/model.safetensors", "colbert_linear.pt", "voices/en/speaker.npy",
)  # fmt: skip
LEFT = (
    "pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "original/params.json", "checkpoint-5/trainer_state.json",
    ".env", ".git/config", "optimizer.pt",
)  # fmt: skip


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))


@pytest.fixture
def source(tmp_path):
    write_files(save_with_letters(tiny_llama(), tmp_path / "source"), (*TAKEN, *LEFT))
    tiny_llama().save_pretrained(tmp_path / "source" / "earlier")
    return tmp_path / "source"


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    """Serves the source as a repository, and gives what was downloaded of it."""
    library, snapshot = pytest.importorskip("huggingface_hub"), tmp_path / "snapshot"

    def download(repository, allow_patterns=None, ignore_patterns=None, **_):
        wanted = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for name in library.utils.filter_repo_objects(files := files_of(source), **wanted):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / name).write_bytes(files[name])
        return str(snapshot)

    monkeypatch.setattr(library, "snapshot_download", download)
    return snapshot


@pytest.mark.parametrize("way", ["folder", "hub", "loaded from a folder", "loaded from the hub"])
def test_all_that_is_no_weight_carries_over(way, source, hub, tmp_path):
    name = "some/model" if "hub" in way else source
    out = qsdk.export(qsdk.load_pretrained(name) if "loaded" in way else name, tmp_path / "out", "dense")
    own, theirs = {"config.json", "generation_config.json", "model.safetensors"}, files_of(source)
    taken = {name: theirs[name] for name in (*TAKEN, "tokenizer.json", "tokenizer_config.json")}
    assert {name: data for name, data in files_of(out).items() if name not in own} == taken
    assert not (hub / "pytorch_model.bin").exists() and not (hub / "onnx").exists()


def test_a_file_that_is_named_alone_takes_only_a_models_files_from_beside_it(source, tmp_path):
    write_files(source, ["taxes.txt"])
    names = files_of(qsdk.export(source / "model.safetensors", tmp_path / "out", "dense")).keys()
    assert {"tokenizer.json", "preprocessor_config.json"} <= names and "taxes.txt" not in names


@pytest.mark.parametrize("options", [(), ("--to", "dense"), ("--to", "compressed-tensors", "--quantize")])
def test_a_part_that_the_models_class_lacks_carries_over(options, tmp_path, qsdk_command):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    (dense := transformers.BertForPreTraining(transformers.BertConfig(vocab_size=50, **sizes))).save_pretrained(
        tmp_path
    )
    values = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(values | {"architectures": ["BertForMaskedLM"]}))
    assert qsdk_command("convert", tmp_path, tmp_path / "out", *options)[0] == 0
    pooler = transformers.BertModel.from_pretrained(tmp_path / "out").pooler
    assert torch.equal(pooler.dense.weight, dense.bert.pooler.dense.weight)


@pytest.mark.parametrize("to", ["qsdk", "dense"])
def test_overwriting_leaves_the_new_model_alone_and_the_users_files(to, tmp_path, qsdk_command):
    save_chat_model(out := tmp_path / "out")
    (out / "model.safetensors").rename(out / "gptq_model-4bit.safetensors")
    earlier = ["quantize_config.json", "adapter_config.json", "adapter_model.bin", "special_tokens_map.json"]
    earlier += [
        "additional_chat_templates/tools.jinja",
        "preprocessor_config.json",
        "modules.json",
        "1_Pooling/config.json",
    ]
    write_files(out, earlier)
    write_files(
        out, own := ["adapter_eval_results.json", "tokenizer_notes.md", "README.md", "runs/log.txt", "my.model"]
    )
    before = files_of(out)
    save_with_letters(tiny_llama(), new := tmp_path / "new")
    (new / "README.md").write_text("the source's")
    assert qsdk_command("convert", new, out, "--to", to, "--overwrite")[0] == 0
    assert qsdk_command("convert", new, tmp_path / "fresh", "--to", to)[0] == 0
    assert files_of(out) == files_of(tmp_path / "fresh") | {name: before[name] for name in own}


def test_a_folder_in_a_files_way_stops_the_overwriting_before_it_starts(tmp_path, qsdk_command):
    save_model(out := tmp_path / "out", gptq)
    write_files(out, ["tokenizer.json/mine.txt"])
    before, new = files_of(out), save_with_letters(tiny_llama(), tmp_path / "new")
    assert "cannot write a file" in qsdk_command("convert", new, out, "--overwrite")[1] and files_of(out) == before


@pytest.mark.parametrize("case", ["folder", "link", "file", "gguf", "adapter", "base", "loaded"])
def test_a_source_is_never_overwritten(case, tmp_path, qsdk_command):
    peft, folder = pytest.importorskip("peft"), save_with_letters(tiny_llama(), tmp_path / "model")
    (tmp_path / "link").symlink_to(folder)
    peft.get_peft_model(qsdk.load_pretrained(folder), peft.LoraConfig()).save_pretrained(
        adapter := tmp_path / "adapter"
    )
    file = qsdk.export(folder, tmp_path / "model.gguf", tokenizer="none")
    source, destination = {
        "folder": (folder, folder), "link": (folder, tmp_path / "link"), "file": (folder / "model.safetensors", folder),
        "gguf": (file, file), "adapter": (adapter, adapter), "base": (adapter, folder),
        "loaded": (qsdk.load_pretrained(folder), folder),
    }[case]  # fmt: skip
    before = files_of(tmp_path)
    with pytest.raises(qsdk.QsdkError, match="holds the source, which would be lost"):
        qsdk.export(source, destination, "gguf" if case == "gguf" else "dense", quantize="int4", overwrite=True)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("to", ["qsdk", "dense", "gguf"])
@pytest.mark.parametrize("files", [None, [], ["config.json"], ["tokenizer.json"]], ids=str)
def test_a_tokenizer_that_is_named_and_is_none_is_refused(to, files, source, tmp_path, qsdk_command):
    if files is not None:
        (tmp_path / "words").mkdir()
        write_files(tmp_path / "words", files)
    status, text = qsdk_command("convert", source, tmp_path / "out", "--to", to, "--tokenizer", tmp_path / "words")
    assert status == 1 and "tokenizer" in text and not (tmp_path / "out").exists()


def test_a_tokenizer_that_is_named_takes_the_place_of_all_of_the_sources(tmp_path):
    save_chat_model(tmp_path / "chat")
    (tmp_path / "chat" / "LICENSE").write_text("terms")
    out = qsdk.export(
        tmp_path / "chat", tmp_path / "out", "dense", tokenizer=save_with_letters(tiny_llama(), tmp_path / "a")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (len(tokenizer), tokenizer.chat_template, (out / "LICENSE").read_text()) == (27, None, "terms")


def test_a_model_whose_folder_is_gone_is_not_written_without_its_tokenizer(source, tmp_path):
    model = qsdk.load_pretrained(source)
    source.rename(tmp_path / "moved")
    with pytest.raises(qsdk.QsdkError, match="cannot find the model's tokenizer"):
        qsdk.export(model, tmp_path / "out", "dense")
    out = qsdk.export(model, tmp_path / "out", "dense", tokenizer=tmp_path / "moved")
    assert relative_error(qsdk.load_pretrained(out)(IDS).logits, model(IDS).logits) < 1e-6


@downloads
@pytest.mark.slow
def test_whisper_from_the_hub_opens_with_its_processor(tmp_path, qsdk_command):
    assert qsdk_command("convert", "openai/whisper-tiny", tmp_path / "out")[0] == 0
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").feature_extractor.sampling_rate == 16_000
    assert "model.decoder.layers.0.fc1.codes" in load_file(tmp_path / "out" / "model.safetensors")


def test_a_bare_model_under_the_config_of_its_pretraining_converts(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    (bare := transformers.MPNetModel(transformers.MPNetConfig(vocab_size=50, **sizes)).eval()).save_pretrained(
        tmp_path / "in"
    )
    bare.config.architectures = ["MPNetForMaskedLM"]
    bare.config.save_pretrained(tmp_path / "in")
    out, ids = qsdk.export(tmp_path / "in", tmp_path / "out", "dense", tokenizer="none"), torch.arange(4, 12)[None]
    assert relative_error(transformers.AutoModel.from_pretrained(out)(ids)[1], bare(ids).pooler_output) < 1e-5


def test_a_speech_model_converts_without_the_vector_that_only_training_uses(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, sound = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).eval(), torch.randn(1, 800)
    state = {name: tensor for name, tensor in model.state_dict().items() if "masked_spec_embed" not in name}
    model.save_pretrained(tmp_path / "in", state_dict=state)
    out = qsdk.export(tmp_path / "in", tmp_path / "out", "dense", tokenizer="none")
    assert relative_error(qsdk.load_pretrained(out)(sound).logits, model(sound).logits) < 1e-5
