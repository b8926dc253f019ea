"""One module for each format.

Each has SUFFIXES, the names of a layer's tensors (the most telling first), and `read_layer(source, name)`, which
checks them against each other and against the config. A dot comes before a suffix unless the module has
another SEPARATOR. A layer may have no tensor but its bias that the reader did not take. With
`own_name` the format's names are not transformers'. GGUF is a container of its own, and has `open_gguf`.
"""

from types import ModuleType

from qsdk._checkpoints.readers import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    llm_awq,
    mlx,
    modelopt,
    mxfp4,
    native,
    torchao,
    vptq,
)  # fmt: skip

READERS: dict[str, ModuleType] = {
    "qsdk": native,
    "auto-round": auto_round,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "llm-awq": llm_awq,
    "mlx": mlx,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
    "torchao": torchao,
    "vptq": vptq,
}
