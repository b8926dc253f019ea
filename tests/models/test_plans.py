import dataclasses

import pytest
import torch
from torch import nn

import qsdk
from qsdk._checkpoints.files import weights_at
from qsdk._checkpoints.reading import open_checkpoint
from qsdk._integrations.transformers.building import build_model
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import plan_quantizing
from qsdk._models.matching import plan_loading
from writers import gptq, save_model


def contents(model):
    return [id(part) for part in (*model.modules(), *model.parameters())]


def test_a_plan_changes_nothing_until_it_is_carried_out():
    model = nn.Sequential(nn.Linear(32, 8), nn.Linear(32, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    before = contents(model)
    plan = plan_quantizing(model, qsdk.QuantizationConfig("int4", skip=["2"]))
    assert [(step.layers, step.format.shape) for step in plan.steps] == [(("0", "1"), (8, 32))]
    assert plan.skipped == {"2": "named by skip (2)"} and contents(model) == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.steps[0].layers = ()
    carry_out(model, plan)
    assert model[0].codes is model[1].codes and type(model[2]) is nn.Linear


def test_a_checkpoints_plan_leaves_empty_layers_for_a_loader(tmp_path):
    save_model(tmp_path, gptq)
    checkpoint = open_checkpoint(weights_at(tmp_path))
    model, _ = build_model(checkpoint, torch.float32)
    before = contents(model)
    plan = plan_loading(model, checkpoint, TransformersNames(model))
    assert contents(model) == before and {step.layers[0] for step in plan.steps} == checkpoint.layers.keys()
    assert {entry.key for entry in plan.dense.values()} >= {"model.norm.weight", "lm_head.weight"}
    carry_out(model, plan)
    assert [model.get_submodule(step.layers[0]).qweight.format for step in plan.steps] == [s.format for s in plan.steps]
    assert all(parameter.is_meta for parameter in model.parameters())
