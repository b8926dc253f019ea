"""The schemes that `quantize` knows, and the format that each one makes."""

from dataclasses import dataclass, replace

import torch

from qsdk._errors import InvalidTypeError, InvalidValueError, unknown
from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.ggml import TYPES
from qsdk._spec.mixes import MIXES
from qsdk._spec.tables import E2M1, IQ4_NL, NF4


@dataclass(frozen=True)
class Scheme:
    bits: int
    table: tuple[float, ...] | None = None
    group_size: int = 32
    # bfloat16 has float32's range, so one format fits any weight, and codes are chosen after its rounding.
    scale_type: str = "bfloat16"
    narrow_type: str | None = None  # if set, a row is one super-group
    float_codes: bool = False

    @property
    def integer(self) -> bool:
        return not (self.table or self.float_codes)


SCHEMES = {
    "nf4": Scheme(4, NF4),
    "fp4": Scheme(4, E2M1),
    "mxfp4": Scheme(4, E2M1, scale_type="e8m0"),
    "nvfp4": Scheme(4, E2M1, group_size=16, scale_type="float32", narrow_type="e4m3"),
    "fp8": Scheme(8, group_size=-1, float_codes=True),
    "int2": Scheme(2),
    "int3": Scheme(3),
    "int4": Scheme(4),
    "int5": Scheme(5),
    "int6": Scheme(6),
    "int8": Scheme(8, group_size=128),
    "iq4_nl": Scheme(4, IQ4_NL),
}


GGML_SCHEMES = tuple(name for name in TYPES if name not in SCHEMES and not name.startswith("iq1"))


def scheme_table(scheme: str) -> torch.Tensor | None:
    table = (SCHEMES.get(scheme) or TYPES[scheme]).table
    return torch.tensor(table, dtype=torch.float32, device="cpu") if table else None


def check_options(scheme: str, group_size: int | None, symmetric: bool, for_model: bool = False) -> str:
    """The scheme's name in small letters. Only a model takes a mix."""
    known = dict.fromkeys((*SCHEMES, *GGML_SCHEMES, *(MIXES if for_model else ())))
    if not isinstance(scheme, str) or scheme.lower() not in known:
        raise unknown("scheme", scheme, known)
    scheme = scheme.lower()
    if scheme not in SCHEMES and (group_size is not None or symmetric is not True):
        raise InvalidValueError(f"ggml fixes the groups of {scheme}; leave group_size and symmetric unset")
    if group_size is not None:
        fix = "use a positive integer, or -1 for one group a row"
        if isinstance(group_size, bool) or not hasattr(group_size, "__index__"):
            raise InvalidTypeError(f"group_size={group_size!r} is not an integer; {fix}")
        if group_size < 1 and group_size != -1:
            raise InvalidValueError(f"group_size={group_size} is not valid; {fix}")
    if not isinstance(symmetric, bool):
        raise InvalidTypeError(f"symmetric={symmetric!r} must be True or False")
    if not symmetric and not SCHEMES[scheme].integer:
        raise InvalidValueError(f"symmetric=False needs an integer scheme such as 'int4', not {scheme!r}")
    return scheme


def scheme_format(
    shape: tuple[int, int], scheme: str, group_size: int | None = None, symmetric: bool = True
) -> GroupedFormat:
    scheme = check_options(scheme, group_size, symmetric)
    if scheme in GGML_SCHEMES:
        return TYPES[scheme].fitting(shape[1]).format(shape)
    chosen, k = SCHEMES[scheme], shape[1]
    group_size = chosen.group_size if group_size is None else int(group_size)
    group_size = k if group_size == -1 else min(group_size, k)
    return GroupedFormat(
        shape=shape,
        scheme=scheme,
        bits=chosen.bits,
        group_size=group_size,
        scale_type=chosen.scale_type,
        zero_point=2 ** (chosen.bits - 1) if symmetric and chosen.integer else 0,
        table=chosen.table is not None,
        zeros=not symmetric,
        super_size=k + -k % group_size if chosen.narrow_type else 0,
        narrow_type=chosen.narrow_type or "int8",
        float_codes=chosen.float_codes,
    )


def scheme_like(format: Format, scheme: str, group_size: int | None = None) -> GroupedFormat:
    """For the same weight, handled in the same way."""
    plain = scheme_format(format.shape, scheme, group_size)
    return replace(plain, experts=format.experts, activations=format.activations)
