"""The ways that a scale is stored. A new one is a record here, and a decoder in each backend that declares it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Encoding:
    """A float, stored as it is."""

    dtype: torch.dtype
    optional: bool = False  # then its name is a feature, and only a backend that declares it is offered the weight
    powers_of_two: bool = False  # it holds nothing else: no sign, and no zero

    def encode(self, values: Tensor) -> Tensor:
        return values.to(self.dtype)

    def decode(self, stored: Tensor) -> Tensor:
        return stored.float()


class Exponent(Encoding):
    """2 ** (byte - 127). The byte 255 is not a number."""

    def encode(self, values: Tensor) -> Tensor:
        return (values.log2().round() + 127).to(self.dtype)

    def decode(self, stored: Tensor) -> Tensor:
        # The byte is a float32's exponent, but for 0, which stands for the subnormal 2 ** -127.
        return (stored.int() << 23).clamp(min=1 << 22).view(torch.float32)


ENCODINGS = {
    "float32": Encoding(torch.float32),
    "bfloat16": Encoding(torch.bfloat16),
    "float16": Encoding(torch.float16),
    "e8m0": Exponent(torch.uint8, optional=True, powers_of_two=True),
}
