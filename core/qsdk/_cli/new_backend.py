import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from qsdk._dispatch.interface import API_VERSION
from qsdk._dispatch.registry import registry
from qsdk._errors import InvalidValueError
from qsdk._files import staged

# By the template's folder: each file, or the path of another's, and where it goes. The first holds the kernels.
_FILES = {
    "common": {
        "README.md": "README.md",
        "gitignore": ".gitignore",
        "workflow.yml": ".github/workflows/conformance.yml",
        "init.py": "src/$module/__init__.py",
        "test.py": "tests/test_conformance.py",
    },
    "python": {"backend.py": "src/$module/backend.py", "pyproject.toml": "pyproject.toml"},
    "own-memory": {
        "kernels.py": "src/$module/kernels.py",
        "runtime.py": "src/$module/runtime.py",
        "backend.py": "src/$module/backend.py",
        "python/pyproject.toml": "pyproject.toml",
    },
    "native": {
        "kernel.c": "native/kernel.c",
        "qsdk_kernel.h": "native/qsdk_kernel.h",
        "backend.py": "src/$module/backend.py",
        "pyproject.toml": "pyproject.toml",
        "setup.py": "setup.py",
    },
}


def new_backend(
    name: Annotated[str, typer.Argument(help="The backend's name, such as acme.")],
    native: Annotated[bool, typer.Option("--native", help="With kernels in C, which pip compiles.")] = False,
    own_memory: Annotated[
        bool, typer.Option("--own-memory", help="For a device that torch does not know, with its own runtime.")
    ] = False,
) -> None:
    """Write an installable plugin, which conforms as it stands, to ./qsdk-NAME."""
    if len(name) > 40 or not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InvalidValueError(
            f"{name!r} cannot name a backend: use up to 40 lower-case letters, digits, - and _, starting with a letter"
        )
    if name == "backends" or any(entry.name == name and entry.built_in for entry in registry().entries):
        raise InvalidValueError(f"the name {name!r} is taken by qsdk itself; choose another")
    if native and own_memory:
        raise InvalidValueError("--native and --own-memory are two templates; choose one")
    folder = Path(f"qsdk-{name}")
    if folder.exists():
        raise InvalidValueError(f"{folder} already exists; move it away or choose another name")
    words = re.split("[-_]", name)
    values = {"name": name, "module": "_".join(["qsdk", *words]), "Name": "".join(map(str.capitalize, words))}
    kind = "native" if native else "own-memory" if own_memory else "python"
    values["kernel"] = Template(next(iter(_FILES[kind].values()))).substitute(values)
    with staged(folder) as draft:
        for part in ("common", kind):
            for source, destination in _FILES[part].items():
                file = f"{source}.txt" if "/" in source else f"{part}/{source}.txt"
                text = (resources.files("qsdk._cli") / "template" / file).read_text(encoding="utf-8")
                path = draft / Template(destination).substitute(values)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(Template(text).substitute(values, api_version=API_VERSION), encoding="utf-8")
    print(f"Wrote {folder}; its kernels are in {folder}/{values['kernel']}. Next:")
    print(f"  pip install -e ./{folder}\n  qsdk conformance --backend {name}")
