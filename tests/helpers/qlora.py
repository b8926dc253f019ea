"""The steps of a QLoRA run, for one process or for every rank."""

import peft
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import qsdk

BATCH = torch.arange(64).view(4, 16)


def build(folder, **options):
    torch.manual_seed(1)
    model = qsdk.load_pretrained(folder, **options)
    model.activation_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")).train()


def optimizer_for(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)


def train(model, optimizer, steps, ids=BATCH):
    losses = []
    for _ in range(steps):
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def _state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(model, optimizer, folder):
    dcp.save(_state(model, optimizer), checkpoint_id=folder)


def resume(model, optimizer, folder):
    dcp.load(state := _state(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
