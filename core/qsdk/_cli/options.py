"""Options that several commands take."""

from typing import Annotated

import torch
import typer

from qsdk._dispatch.registry import registry
from qsdk._dispatch.selection import get_backend, set_backend
from qsdk._errors import unknown
from qsdk._spec.format import FLOAT_DTYPES, dtype_name
from qsdk._spec.schemes import SCHEMES

BackendOption = Annotated[str | None, typer.Option(help="The backend to use. [default: the best that is present]")]
SchemeOption = Annotated[str, typer.Option(help=f"One of {', '.join(SCHEMES)}.")]
ModelArgument = Annotated[
    str, typer.Argument(help="A folder, a .gguf or .pt file, or a hub id such as owner/repo or owner/repo:Q4_K_M.")
]
GgufOption = Annotated[str | None, typer.Option(help="Which GGUF file of a hub repository to take.")]
CacheDtypeOption = Annotated[str, typer.Option(help="auto for 16 bits, float32, float16, bfloat16 or int8.")]
DtypeOption = Annotated[str | None, typer.Option(help="bf16, fp16 or fp32. [default: the checkpoint's]")]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse_dtype(name: str) -> torch.dtype:
    known = {**_DTYPES, **{dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}}
    if name.lower() not in known:
        raise unknown("dtype", name, _DTYPES)
    return known[name.lower()]


def select(backend: str | None) -> str:
    """Sets the backend if one is named, and describes the one in use."""
    if backend:
        set_backend(backend)
    return registry().find(get_backend()).title
