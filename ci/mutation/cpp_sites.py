"""Mutants of the cpu backend's C++. All are compiled into one library, where `M(n)` is 1 for the one that is on."""

import ctypes
import itertools
import os
import random
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from sites import Site, Switches

from qsdk_backends.cpu import build
from qsdk_backends.cpu.backend import CpuBackend

# The quantizer, the GGUF reader, the choice of instruction set and prefetching are no part of an operator's result.
LEFT_OUT = ("fit.h", "moves.h", "processor.h", "warming.h")
# Each needs to know nothing of the expression around it.
CHANGES = {
    **{f" {sign} ": f" {sign} M(#) + " for sign in ("+", "<", "<=", ">", ">=", "==", "!=", "<<", ">>")},
    " - ": " - M(#) - ",
    " * ": " * (1 + M(#)) * ",
    " & ": " & ~M(#) & ",
    " && ": " && !M(#) && ",
    " || ": " || M(#) || ",
}
STATEMENT = re.compile(r" +(?!return|continue|break|alignas)[\w.\[\]>:-]+(\[.*\])?( [-+|*]?= |\().*;")
NOT_CODE = re.compile(r"\s*(#|template|using|static_assert)|.*(constexpr|prefetch|operator|\\$)")
SWITCH = """
#define SHOWN __attribute__((visibility("default"), used))
SHOWN inline int mutant = -1;
template <int N> SHOWN inline char reached;  // it exists only if the site is compiled
#define M(N) (reached<N> || (reached<N> = 1), int(mutant == N))
"""
Edit = tuple[Path, int, str]  # a file, a line's index, and what it becomes


def _candidates(folder: Path) -> Iterator[tuple[Edit, str]]:
    for file in sorted(file for file in folder.iterdir() if file.name not in LEFT_OUT):
        lines = [line.partition("//")[0].rstrip() for line in file.read_text().splitlines()]
        for index, line in enumerate(lines):
            if NOT_CODE.match(line):
                continue
            for old, new in CHANGES.items():
                for found in re.finditer(re.escape(old), line):
                    changed = line[: found.start()] + new + line[found.end() :]
                    yield (file, index, changed), changed.replace("M(#)", "«1»").strip()
            if STATEMENT.fullmatch(line) and lines[index - 1][-1:] in ";{}" and line.count("(") == line.count(")"):
                yield (file, index, f"if (!M(#)) {line}"), f"«left out» {line.strip()}"


def _not_compiling(edits: dict[int, Edit], originals: dict[Path, str], options: list[str]) -> set[int]:
    """Writes the edits. For each error it gives the edit on that line, or else the nearest before it."""
    texts = {file: text.splitlines() for file, text in originals.items()}
    for number, (file, index, line) in edits.items():
        texts[file][index] = line.replace("#", str(number))
    for file, lines in texts.items():
        file.write_text("\n".join(lines) + "\n")
    command = [*build.find_compiler(), "-std=c++17", "-fsyntax-only", *options]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    places = {edit[:2]: number for number, edit in edits.items()}
    blamed = set()
    for file, line in re.findall(
        r"^(\S+):(\d+):\d+: +(?:error|note: in expansion of macro .M.$)", errors, re.MULTILINE
    ):
        before = ((Path(file), index) for index in reversed(range(int(line))))
        blamed.update(itertools.islice((places[place] for place in before if place in places), 1))
    return blamed


def mutate(backends: Path, count: int, pick: random.Random) -> tuple[list[Site], Switches]:
    """Changes the copy of qsdk_backends in `backends`, and builds it for this processor."""
    isa, folder, header = CpuBackend().isa, backends / "cpu" / "native", backends / "switch.h"
    build.SOURCES, originals = folder, {file: file.read_text() for file in folder.iterdir()}
    found = list(_candidates(folder))
    pick.shuffle(found)
    # One on a line. Many will turn out to be for other instruction sets, or not to compile.
    drawn = list({edit[:2]: (edit, shown) for edit, shown in found[: 4 * count]}.values())
    edits, flags = dict(enumerate(edit for edit, _ in drawn)), ["-include", str(header), "-w", "-O1"]
    header.write_text(SWITCH)
    known = build.X86 if isa in build.X86 else build.ARM
    owners = {part: own for own in build.lineage(isa, known) for part in known[own].parts.split()}
    checks = [build.part_options(own, part, known) for part, own in owners.items()]
    for options in (*checks, ["-DQSDK_ISAS=", str(folder / "library.cpp")]):
        while broken := _not_compiling(edits, originals, [*flags, *options]):
            edits = {number: edit for number, edit in edits.items() if number not in broken}
    library = ctypes.CDLL(str(path := build.build(backends / build.LIBRARY_NAME, flags, only=[isa])))
    os.environ["QSDK_CPU_LIBRARY"] = str(path)

    symbols = {number: f"_Z7reachedILi{number}EE" for number in edits}
    compiled = [number for number in edits if hasattr(library, symbols[number])][:count]
    marks = {number: ctypes.c_char.in_dll(library, symbols[number]) for number in compiled}

    def take_reached() -> list[int]:
        reached = [number for number, mark in marks.items() if mark]
        for number in reached:
            marks[number].value = 0
        return reached

    def turn_on(number: int) -> None:
        ctypes.c_int.in_dll(library, "mutant").value = number

    sites = [Site(number, edits[number][0].name, edits[number][1] + 1, drawn[number][1]) for number in compiled]
    return sites, Switches(turn_on, take_reached)
