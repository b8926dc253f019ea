import gc
import os
import shutil
import sys

import pytest
import torch
from hypothesis import settings

import qsdk
from qsdk import _cli
from qsdk._dispatch import choice, registry, selection
from qsdk_command import main

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if (seed := os.environ.get("QSDK_TEST_SEED")) and not os.environ.get("QSDK_TEST_ALL"):
        rotating = [item for item in items if item.get_closest_marker("rotating")]
        for item in rotating[int(seed) // 4 % 2 :: 2]:
            item.add_marker(pytest.mark.skip(reason="it is not this commit's turn"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and (reason := registry.registry().find("cpu").problem()):
        pytest.skip(f"there is no cpu backend: {reason}")
    if item.get_closest_marker("compiler") and not (shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("there is no C++ compiler")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Loading a model collects garbage, which would otherwise walk through every library that is imported by now."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_dispatch(monkeypatch):
    """Each test starts with nothing selected, and may add backends of its own."""
    copy = registry.Registry()
    copy.entries = list(registry.registry().entries)
    monkeypatch.setattr(registry, "_installed", copy)
    monkeypatch.setattr(selection, "_process", None)
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.delenv("QSDK_BACKEND", raising=False)
    choice._cached.cache_clear()
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.native), "reference"])
def backend(request):
    with qsdk.use_backend(request.param, strict=True):
        yield request.param


@pytest.fixture
def qsdk_command(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status and everything that it printed."""
    monkeypatch.setattr(_cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(_cli.warnings, "formatwarning", _cli.warnings.formatwarning)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["qsdk", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        code = stop.value.code
        return (1, code) if isinstance(code, str) else (code, capsys.readouterr().out)

    return run
