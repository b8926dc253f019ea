"""A config may say that two weights are tied while the file holds one for each. Then each layer keeps its own."""

import json

import pytest
import torch

import qsdk
from support import relative_error, tiny_llama

transformers = pytest.importorskip("transformers")
IDS = torch.arange(4, 12)[None]
CONFIGS = [
    qsdk.QuantizationConfig("int8", **options) for options in ({"embeddings": True}, {"layers": {"lm_head": "int8"}})
]


def logits(model):
    return model(IDS, **({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})).logits


@pytest.fixture(params=["llama", "t5"])
def dense(request, tmp_path):
    if request.param == "t5":  # its config always says tied
        config = transformers.T5Config(vocab_size=200, d_model=64, d_ff=64, num_layers=1, tie_word_embeddings=False)
        model = transformers.T5ForConditionalGeneration(config).eval()
        model.lm_head.weight = torch.nn.Parameter(torch.randn(200, 64))
        model.save_pretrained(tmp_path)
    else:
        (model := tiny_llama()).save_pretrained(tmp_path)
        values = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(values | {"tie_word_embeddings": True}))
    return model


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("way", ["load_pretrained", "from_pretrained", "calibrated"])
def test_a_head_of_the_files_own_stays_apart_through_quantizing_and_saving(way, config, dense, tmp_path):
    if way == "from_pretrained":
        model = type(dense).from_pretrained(tmp_path, quantization_config=config)
    else:
        model = qsdk.load_pretrained(tmp_path, quantize=config, calibration=IDS if way == "calibrated" else None)
    model.tie_weights()  # as peft and Trainer do
    packed = model.get_input_embeddings() if config.embeddings else model.lm_head
    assert packed.qweight and relative_error(logits(model), logits(dense)) < 0.05
    model.save_pretrained(tmp_path / "packed")
    for load in (qsdk.load_pretrained, type(dense).from_pretrained):
        assert relative_error(logits(load(tmp_path / "packed")), logits(model)) < 1e-5


@pytest.mark.parametrize("options", [(), ("--embeddings",), ("--to", "dense")])
def test_a_head_of_the_files_own_stays_apart_through_convert(options, dense, tmp_path, qsdk_command):
    scheme = () if "dense" in options else ("--scheme", "int8")
    assert qsdk_command("convert", tmp_path, tmp_path / "out", *scheme, *options)[0] == 0
    assert relative_error(logits(type(dense).from_pretrained(tmp_path / "out")), logits(dense)) < 0.05


def test_a_file_that_holds_a_tied_weight_twice_gives_one_copy(tmp_path):
    (dense := tiny_llama(tied=True)).config.save_pretrained(tmp_path)
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    model = qsdk.load_pretrained(tmp_path, quantize=CONFIGS[0])
    assert model.lm_head.codes is model.model.embed_tokens.codes


def test_a_state_that_contradicts_its_ties_is_refused():
    state, config = tiny_llama().state_dict(), tiny_llama(tied=True).config
    with pytest.raises(qsdk.QsdkError, match="differs from the weight that the config ties it to"):
        transformers.LlamaForCausalLM.from_pretrained(
            None, config=config, state_dict=state, quantization_config=CONFIGS[0]
        )
