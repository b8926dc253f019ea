"""Weights in the memory of a device that torch does not know.

torch can pass around only tensors. So such a weight has one, of a byte, whose storage keeps the real thing alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qsdk._errors import BackendError

HANDLE = "handle"
HANDLE_PARTS = ((HANDLE, (1,), "uint8"),)  # of its layout


class Resident:
    """What `Backend.upload` gives. It never changes, and frees the device's memory when it is dropped."""

    nbytes: int  # on the device

    def download(self) -> Mapping[str, Tensor]:
        """New tensors on the host, with the very bits of `weight.tensors` when it was uploaded."""
        raise NotImplementedError

    def expert(self, index: int) -> Resident | None:
        """Of a stack: one weight, in the same memory. With None, the core takes that from a copy on the host."""
        return None


@dataclass
class Held:
    resident: Resident
    on_host: Mapping[str, Tensor] | None = None  # once a call has needed it there


_held: weakref.WeakKeyDictionary[torch.UntypedStorage, Held] = weakref.WeakKeyDictionary()


@torch.inference_mode(False)
def new_handle(resident: Resident) -> Tensor:
    handle = torch.tensor([0], dtype=torch.uint8, device="cpu")
    _held[handle.untyped_storage()] = Held(resident)
    return handle


def is_any_held() -> bool:
    return bool(_held)


def held_by(handle: Tensor) -> Held:
    if (held := _held.get(handle.untyped_storage())) is None:
        raise BackendError(
            "this is a copy of the handle of a weight in a device's own memory; copy or save the layer or the weight"
        )
    return held
