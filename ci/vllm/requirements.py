"""Prints what the installed vLLM requires, less torch and all that serves only GPUs."""

import re
from importlib import metadata

LEFT_OUT = re.compile(
    r"torch|nvidia-|nvtx|pynv|flashinfer|tilelang|fastsafetensors|instanttensor|quack-|tokenspeed|humming",
    re.IGNORECASE,
)

for requirement in metadata.requires("vllm") or ():
    if not LEFT_OUT.match(requirement) and "extra ==" not in requirement:
        print(requirement)
