"""torchrun --standalone --nproc-per-node 3 examples/tensor_parallel.py

The ranks must divide the model's attention heads and key-value heads, and this one has 9 and 3.
For GPUs, also set QSDK_BACKEND=cuda.
"""

import torch.distributed as dist
from transformers import AutoTokenizer

import qsdk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = qsdk.load_pretrained(MODEL, quantize="nf4", tp_plan="auto")  # a quantized checkpoint needs no quantize=
tokenizer = AutoTokenizer.from_pretrained(MODEL)
chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)  # every rank makes the same call

if dist.get_rank() == 0:
    print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))
    print(f"each of {dist.get_world_size()} ranks holds {model.get_memory_footprint() / 1e6:.0f} MB")
dist.destroy_process_group()
