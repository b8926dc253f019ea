"""Reads a Metal kernel's signature, and turns its source into a C++ program."""

import re
from typing import NamedTuple

_KERNEL = re.compile(r"^kernel void (\w+)\((.*?\]\])\) \{", re.MULTILINE | re.DOTALL)
_BUFFER = re.compile(r"((?:device|constant) [\w ]+)([*&]) \w+ \[\[buffer\((\d+)\)\]\]")
_POSITION = re.compile(r"uint3? \w+ \[\[(\w+)\]\]")
_SHARED_ARRAY = re.compile(r"^( +)threadgroup (\w+ (\w+)\[.*\]);", re.MULTILINE)


class Translation(NamedTuple):
    name: str
    writable: tuple[bool, ...]  # for each buffer
    program: str


def translate(source: str) -> Translation:
    """Raises SyntaxError, as torch does for source that Metal refuses."""
    if not source.isascii():
        raise SyntaxError("Metal source must be ASCII")
    if len(kernels := _KERNEL.findall(source)) != 1:
        raise SyntaxError(f"the emulator takes a source with one kernel, not {len(kernels)}")
    name, parameters = kernels[0]
    arguments: list[str] = []
    writable: list[bool] = []
    for parameter in map(str.strip, parameters.split(",")):
        if (buffer := _BUFFER.fullmatch(parameter)) and int(buffer[3]) == len(writable):
            arguments.append(f"{'*' * (buffer[2] == '&')}({buffer[1]}*)buffers[{buffer[3]}]")
            writable.append("const" not in buffer[1])
        elif position := _POSITION.fullmatch(parameter):
            arguments.append(f"at.{position[1]}")
        else:
            raise SyntaxError(f"`{parameter}` is neither a position nor buffer {len(writable)} with an address space")
    # One threadgroup runs at a time, so its memory can be static.
    body = _SHARED_ARRAY.sub(r"\1static \2; emulator::share(\3, sizeof \3);", source)
    entry = f"void emulator::run_thread(const Position& at, void* const* buffers) {{ {name}({', '.join(arguments)}); }}"
    return Translation(name, tuple(writable), f"{body}\n{entry}\n")
