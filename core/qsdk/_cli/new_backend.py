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

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "src/$module/__init__.py",
    "backend.py": "src/$module/backend.py",
    "test.py": "tests/test_conformance.py",
}


def new_backend(name: Annotated[str, typer.Argument(help="The backend's name, such as acme.")]) -> None:
    """Write an installable plugin, which conforms as it stands, to ./qsdk-NAME."""
    if len(name) > 40 or not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InvalidValueError(
            f"{name!r} cannot name a backend: use up to 40 lower-case letters, digits, - and _, starting with a letter"
        )
    if name == "backends" or any(entry.name == name and entry.built_in for entry in registry().entries):
        raise InvalidValueError(f"the name {name!r} is taken by qsdk itself; choose another")
    folder = Path(f"qsdk-{name}")
    if folder.exists():
        raise InvalidValueError(f"{folder} already exists; move it away or choose another name")
    words = re.split("[-_]", name)
    values = {"name": name, "module": "_".join(["qsdk", *words]), "Name": "".join(map(str.capitalize, words))}
    with staged(folder) as draft:
        for source, destination in _FILES.items():
            text = (resources.files("qsdk._cli") / "template" / f"{source}.txt").read_text(encoding="utf-8")
            path = draft / Template(destination).substitute(values)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(values, api_version=API_VERSION), encoding="utf-8")
    print(f"Wrote {folder}; its kernel is in {folder}/src/{values['module']}/backend.py. Next:")
    print(f"  pip install -e ./{folder}\n  qsdk conformance --backend {name}")
