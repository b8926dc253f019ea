import ctypes
import subprocess

import pytest

from qsdk_backends.cpu import abi, build


@pytest.mark.compiler
def test_each_structure_has_the_fields_of_the_header_at_their_places():
    kinds = [kind for kind in vars(abi).values() if isinstance(kind, type) and ctypes.Structure in kind.__bases__]
    claims = [f"sizeof({kind.__name__}) == {ctypes.sizeof(kind)}" for kind in kinds]
    for kind in kinds:
        claims += (f"offsetof({kind.__name__}, {name}) == {getattr(kind, name).offset}" for name, _ in kind._fields_)
    lines = ['#include "abi.h"', "using namespace qsdk;", *(f"static_assert({claim});" for claim in claims)]
    command = [*build.find_compiler(), "-std=c++17", "-fsyntax-only", "-I", build.SOURCES, "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert len(kinds) == 17 and done.returncode == 0, done.stderr
