"""torchrun --standalone --nproc-per-node 2 examples/qlora_fsdp.py FOLDER

It trains for three steps and saves to FOLDER. Run it again, on any number of ranks, and it goes on from there.
"""

import os
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer

import qsdk

MODEL, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(sys.argv[1])
TEXTS = ["A tile has sixty-four outputs.", "Every scale is stored as an integer."]

if torch.accelerator.is_available():
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group()
torch.manual_seed(0)  # so that every rank starts with the same adapters
model = qsdk.load_pretrained(MODEL, torch.float32, device_map="cpu", quantize="nf4")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
for module in (*model.get_decoder().layers, model):
    fully_shard(module)  # moves this rank's shard to its device
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)


def state() -> dict:
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))


if (folder / ".metadata").exists():
    dcp.load(saved := state(), checkpoint_id=folder)
    set_state_dict(model, optimizer, **saved)

ids = AutoTokenizer.from_pretrained(MODEL)(TEXTS[dist.get_rank() % 2], return_tensors="pt").input_ids
for _ in range(3):
    (loss := model(ids, labels=ids).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.3f}")
dcp.save(state(), checkpoint_id=folder)
dist.destroy_process_group()
