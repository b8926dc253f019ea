import pytest
import torch

import qsdk
from support import relative_error, tiny_llama
from writers import WRITERS, save_gguf, save_model

pytestmark = pytest.mark.filterwarnings("ignore::qsdk.FallbackWarning")
IDS = torch.arange(5)[None]


@pytest.mark.parametrize("elsewhere", [None, "cpu", "disk"])
@pytest.mark.parametrize("writer", [*WRITERS, save_gguf])
def test_every_format_loads_onto_the_device_and_offloads(writer, elsewhere, tmp_path):
    if writer is save_gguf:
        save_gguf(tmp_path / "model.gguf", dense := tiny_llama())
    else:
        dense = save_model(tmp_path, writer)
    places = {"model.layers": elsewhere} | dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "sim:0"
    )
    model = qsdk.load_pretrained(tmp_path, device_map=places if elsewhere else None)
    assert model.device.type == "sim"
    for _ in range(2):
        assert relative_error(model(IDS.to("sim")).logits.cpu(), dense(IDS).logits) < 1e-5
    assert all(parameter.is_meta == bool(elsewhere) for parameter in model.model.layers.parameters())


def test_a_prepared_model_saves_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr("qsdk._ops.quantizer.native", lambda _: None)  # so that one quantizer serves both devices
    tiny_llama(tied=True).save_pretrained(tmp_path / "dense")
    for name, place in (("sim", None), ("cpu", "cpu")):
        model = qsdk.load_pretrained(
            tmp_path / "dense", device_map=place, quantize=qsdk.QuantizationConfig(embeddings=True)
        )
        assert bool(model.model.layers[0].mlp.up_proj.qweight.format.layout) == (name == "sim")
        assert model.lm_head.codes is model.model.embed_tokens.codes
        model.save_pretrained(tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("cpu", "sim")}) == 1


def test_calibration_runs_on_the_device(tmp_path):
    (dense := tiny_llama(num_hidden_layers=1)).save_pretrained(tmp_path)
    ids = torch.randint(20, (8, 16))
    models = qsdk.load_pretrained(tmp_path, calibration=ids, bits=4.5), qsdk.load_pretrained(tmp_path, quantize="nf4")
    calibrated, plain = (relative_error(model(ids.to("sim")).logits.cpu(), dense(ids).logits) for model in models)
    assert models[0].device.type == "sim" and calibrated < 0.9 * plain
