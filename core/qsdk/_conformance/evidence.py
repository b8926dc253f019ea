"""A failure as a safetensors file: its operands, its expected and actual results, and what it takes to run it again."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from qsdk._conformance.case import Case
from qsdk._conformance.checks import SPECIAL, parse_case
from qsdk._conformance.operands import Operands, make_operands
from qsdk._conformance.outcome import Result
from qsdk._conformance.real_model import LOGITS
from qsdk._conformance.steps import step_tensors
from qsdk._errors import InvalidValueError, concerning
from qsdk._files import staged

KEY = "qsdk failure"  # in the file's metadata
VERSION = 1


def file_name(case_id: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9+.-]+', '_', case_id)[:160]}.{zlib.crc32(case_id.encode()):08x}.safetensors"


def case_tensors(case: Case) -> dict[str, Tensor]:
    """For a failure that brings no operands of its own, such as a crash."""
    if case.category == "steps":
        return step_tensors(case)
    return {} if case.category in ("large", "huge") else make_operands(case).saved()


def save_failure(
    path: Path, case_id: str, result: Result, target: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """`target` has the arguments of `Target`."""
    facts = {"version": VERSION, "id": result.id, "case": case_id, "message": result.message, **target}
    own = {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    with staged(path) as draft:
        draft.write_bytes(safetensors.torch.save(own, {KEY: json.dumps(facts)}))


@dataclass(frozen=True)
class SavedFailure:
    id: str
    case: Case
    backend: str
    emulate: bool
    device: str | None
    operands: Operands | None  # None for a case of many calls, whose data comes from its id


def load_failure(path: Path) -> SavedFailure:
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})[KEY])
            if facts["version"] != VERSION:
                raise ValueError(f"it has version {facts['version']!r}, and this release reads {VERSION}")
            if facts["case"].endswith(f"/{LOGITS}"):
                raise ValueError("it holds a model's logits, which only --model can compute again")
            names, options = file.keys(), (str(facts["name"]), bool(facts["emulate"]), facts["device"])
            case, tensors = parse_case(facts["case"], limited=False), {name: file.get_tensor(name) for name in names}
            operands = None if case.category in SPECIAL else Operands.from_saved(tensors)
    except FileNotFoundError:
        raise InvalidValueError(f"there is no file {path}") from None
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidValueError(f"{path} is not a saved failure that can be replayed: {cause}") from None
    if operands:
        with concerning(path):
            operands.check_against(case)
    return SavedFailure(str(facts["id"]), case, *options, operands)
