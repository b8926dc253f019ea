"""Files that the original libraries wrote, with the weights and logits that they give."""

import pytest
import torch

import qsdk
from samples import INDEX, error, sample

each = pytest.mark.parametrize("name", INDEX)


def assert_logits(model, name, tolerance=None):
    expected = sample(name)[1]
    for tokens in (1, 5, 12):
        logits = model(expected["input_ids"][:, :tokens]).logits
        assert error(logits, expected["logits"][:, :tokens]) < (tolerance or INDEX[name]["logit_tol"])


@each
def test_each_sample_gives_its_weights(name, backend):
    path, expected = sample(name)
    weights = qsdk.read_checkpoint(path)
    dense = {key.removeprefix("weight."): value for key, value in expected.items() if key.startswith("weight.")}
    assert len(dense) >= 2
    for module, values in dense.items():
        assert error(qsdk.dequantize(weights[module], torch.float32), values) < INDEX[name]["weight_tol"]


@each
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, None), (torch.float16, None), (torch.bfloat16, 3e-2)])
def test_each_sample_gives_its_logits(name, dtype, tolerance):
    model = qsdk.load_pretrained(sample(name)[0], dtype)
    assert_logits(model, name, tolerance)
    with qsdk.use_backend("reference", strict=True):
        assert_logits(model, name, tolerance)


@each
@pytest.mark.native
def test_each_sample_stays_packed_on_native_kernels(name):
    path = sample(name)[0]
    model = qsdk.load_pretrained(path)
    file = (
        path
        if path.is_file()
        else next(f for f in path.iterdir() if f.name.startswith("model") and f.suffix != ".json")
    )
    weights = qsdk.read_checkpoint(path).values()
    # Outputs are padded to whole tiles of 64, which in a model this small is up to a fifth of it.
    padding = sum(weight.nbytes * (-weight.shape[-2] % 64) / -(weight.shape[-2] // -64 * 64) for weight in weights)
    assert sum(parameter.nbytes for parameter in model.parameters()) - padding <= 1.15 * file.stat().st_size
    for weight in weights:
        for rows in (1, 64):
            served = qsdk.explain(
                torch.ones(rows, weight.shape[-1]), weight.expert(0) if weight.format.experts else weight
            )
            assert served.backend == "cpu" and served.kernel != "composed"


@each
def test_a_model_offloaded_to_disk_saves_and_reloads_bit_for_bit(name, tmp_path):
    path = sample(name)[0]
    places = {"model.embed_tokens": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "disk"}
    blocks = {name.split(".")[2] for name in qsdk.read_checkpoint(path) if ".layers." in name}
    places |= {f"model.layers.{block}": "disk" if block == max(blocks) else "cpu" for block in blocks}
    model = qsdk.load_pretrained(path, torch.float32, places)
    assert all(parameter.is_meta for parameter in model.model.layers[-1].parameters())
    assert_logits(model, name)
    model.save_pretrained(tmp_path)
    original, saved = qsdk.read_checkpoint(path), qsdk.read_checkpoint(tmp_path)
    if "lm_head" in saved.keys() - original.keys():  # offloading unties it from the embedding
        original["lm_head"] = original["model.embed_tokens"]
    assert original.keys() == saved.keys()
    for module, weight in original.items():
        assert saved[module].format == weight.format
        assert all(torch.equal(saved[module].tensors[part], tensor) for part, tensor in weight.tensors.items())
    before, after = (qsdk.load_pretrained(place, torch.float32) for place in (path, tmp_path))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)  # dense tensors too
    assert_logits(after, name)
