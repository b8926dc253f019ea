"""One module for each format.

Each has SUFFIXES, the names of a layer's tensors (the most telling first), and `read_layer(source, name)`, which
checks them against each other and against the config. A dot comes before a suffix unless the module has
another SEPARATOR. GGUF is a container of its own, and has `open_gguf`.
"""

from types import ModuleType

from qsdk._checkpoints.readers import awq, bitsandbytes, compressed_tensors, gptq, llm_awq, mxfp4, native, torchao, vptq

READERS: dict[str, ModuleType] = {
    "qsdk": native,
    "bitsandbytes": bitsandbytes,
    "gptq": gptq,
    "awq": awq,
    "llm-awq": llm_awq,
    "compressed-tensors": compressed_tensors,
    "mxfp4": mxfp4,
    "torchao": torchao,
    "vptq": vptq,
}
