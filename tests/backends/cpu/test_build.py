"""Which compiler builds the library, and for what. ci/install_check has whole installs."""

import shutil
import sys

import pytest

from qsdk_backends.cpu import build
from support import ISAS


def test_a_compiler_whose_path_has_spaces_and_backslashes_is_taken_whole(tmp_path, monkeypatch):
    (compiler := tmp_path / r"Program Files\clang++").symlink_to(sys.executable)
    monkeypatch.setenv("CXX", str(compiler))
    assert build.find_compiler() == [str(compiler)]
    monkeypatch.setenv("CXX", "ccache g++")
    assert build.find_compiler() == ["ccache", "g++"]


def test_a_compiler_that_only_offers_to_install_one_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "c++").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert build.own_compiler() is None


def test_zig_is_never_told_of_a_processor_with_more_than_the_instruction_set():
    flags = build._spelled(["/any/zig", "cc", *build.part_options("avx2", "floats", build.X86)])
    assert "-mavx2" in flags and not any(flag.startswith(("-mtune", "-mcpu", "-march")) for flag in flags)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.compiler
def test_an_install_finds_the_instruction_sets_that_the_library_does():
    assert build.for_install(build.find_compiler(), only_best=False) == ISAS


def test_where_no_program_may_run_an_install_takes_every_instruction_set_that_its_compiler_knows(monkeypatch):
    *older, newest = build.HOST.isas

    def run(command):
        if len(command) == 1 or build.HOST.isas[newest].flags.split()[0] in command:
            raise build.BuildError("refused")
        return ""

    monkeypatch.setattr(build, "_run", run)
    assert build.for_install(["c++"], only_best=True) == older[::-1]
