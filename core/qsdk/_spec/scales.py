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


class SignedByte(Encoding):
    def encode(self, values: Tensor) -> Tensor:
        return values.round().clamp_(-127, 127).to(self.dtype)


class Float8(Encoding):
    """E4M3, in plain arithmetic, since many devices lack the dtype. With its low seven bits set, a byte is NaN."""

    LARGEST = 448.0

    def encode(self, values: Tensor) -> Tensor:
        sizes = values.abs().clamp_(max=self.LARGEST)
        binades = (sizes.view(torch.int32) >> 23).clamp_(min=127 - 6) - (127 - 6)  # subnormals share the first's step
        steps = (sizes * (127 + 9 - binades << 23).view(torch.float32)).round_()
        return (8 * binades + steps + 128 * (values < 0)).to(self.dtype)

    def decode(self, stored: Tensor) -> Tensor:
        # As the top of a float16, whose subnormals match, it is 256 times too small.
        return (stored.view(torch.int8).short() * 128 & ~0x4000).view(torch.float16).float() * 256


E4M3 = Float8(torch.uint8, optional=True)

ENCODINGS = {
    "float32": Encoding(torch.float32),
    "bfloat16": Encoding(torch.bfloat16),
    "float16": Encoding(torch.float16),
    "e8m0": Exponent(torch.uint8, optional=True, powers_of_two=True),
}
NARROW = {"int8": SignedByte(torch.int8), "e4m3": E4M3}  # of a scale that its super-group's then multiplies
