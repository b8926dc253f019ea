"""python examples/mixture_of_experts.py

A small Mixtral with random weights, so that nothing is downloaded. `qsdk.load_pretrained` takes a real one.
"""

import torch
from transformers import AutoModelForCausalLM, MixtralConfig

import qsdk

config = MixtralConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=2, vocab_size=1000)
model = qsdk.quantize_model(AutoModelForCausalLM.from_config(config), "nf4")
print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5, do_sample=False))

# The operator underneath: 5 tokens, each through 2 of 8 experts.
stack = qsdk.quantize(torch.randn(8, 512, 256), "nf4")
print(qsdk.matmul_experts(torch.randn(5, 256), stack, torch.randint(0, 8, (5, 2))).shape)
