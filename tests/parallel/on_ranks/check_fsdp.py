import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import qlora
import qsdk
import writers
from support import relative_error, tiny_llama, tiny_moe

SHARED = Path(os.environ["SHARED_FOLDER"])  # the test that starts the ranks fills it, and reads it afterwards


def shard(model, **options):
    for block in model.get_decoder().layers:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def train(model, optimizer, steps, mesh):
    losses = qlora.train(model, optimizer, steps, qlora.BATCH.chunk(mesh.size())[mesh.get_local_rank()])
    torch.distributed.all_reduce(losses)
    return losses / mesh.size()


def test_qlora_follows_one_process_and_saves(mesh):
    model, expected = shard(qlora.build(SHARED / "base")), torch.load(SHARED / "losses.pt", weights_only=True)
    codes = model.get_decoder().layers[0].mlp.up_proj.base_layer.codes
    assert codes.to_local().numel() * mesh.size() == codes.numel()
    optimizer = qlora.optimizer_for(model)
    assert train(model, optimizer, 4, mesh) == pytest.approx(expected[:4], rel=1e-4)
    qlora.save(model, optimizer, SHARED / "saved by ranks")


def test_ranks_resume_what_one_process_saved(mesh):
    model, expected = shard(qlora.build(SHARED / "other")), torch.load(SHARED / "losses.pt", weights_only=True)
    qlora.resume(model, optimizer := qlora.optimizer_for(model), SHARED / "saved by one")
    assert train(model, optimizer, 4, mesh) == pytest.approx(expected[4:], rel=1e-4)


def test_qlora_under_ddp_follows_one_process(mesh):
    model = torch.nn.parallel.DistributedDataParallel(qlora.build(SHARED / "base"))
    expected = torch.load(SHARED / "losses.pt", weights_only=True)
    assert train(model, qlora.optimizer_for(model), 4, mesh) == pytest.approx(expected[:4], rel=1e-4)


def test_mixed_precision_leaves_the_packed_integers_alone(mesh):
    model = shard(qlora.build(SHARED / "base"), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    expected = torch.load(SHARED / "losses.pt", weights_only=True)
    assert train(model, qlora.optimizer_for(model), 4, mesh) == pytest.approx(expected[:4], rel=2e-2)


@pytest.mark.parametrize("kind", ["act-order", "vptq", "tied", "experts"])
def test_a_sharded_model_runs_again_and_again_and_gathers(kind, tmp_path):
    def build():
        if kind in ("tied", "experts"):
            dense = tiny_llama(tied=True) if kind == "tied" else tiny_moe("gpt_oss")
            return qsdk.quantize_model(dense, embeddings=True, quiet=True, fuse=False)
        writers.save_model(tmp_path, writers.vptq if kind == "vptq" else partial(writers.gptq, scattered=True))
        return qsdk.load_pretrained(tmp_path, fuse=False)  # as a sharded one is not

    source, other, full = build(), shard(build(), reshard_after_forward=True), StateDictOptions(full_state_dict=True)
    with torch.no_grad():
        expected = source(qlora.BATCH).logits
        shard(source)
        assert relative_error(other(qlora.BATCH).logits, expected) > 0.1
        set_model_state_dict(other, get_model_state_dict(source, options=full), options=full)
        assert all(torch.equal(model(qlora.BATCH).logits, expected) for model in (source, other) * 2)
