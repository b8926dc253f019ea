"""Reading text as people save it, and writing so that no half-made file is ever left."""

import codecs
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qsdk._errors import InvalidValueError

MAX_TEXT_BYTES = 64 * 2**20
_REMOVE_WHEN_INPUT_ENDS = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, UTF-16 with one (as PowerShell writes), or else Windows-1252."""
    try:
        with path.open("rb") as file:
            data = b"".join(itertools.islice(iter(lambda: file.read(2**20), b""), (MAX_TEXT_BYTES >> 20) + 1))
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InvalidValueError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a text file")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


@contextlib.contextmanager
def _scratch(near: Path, guarded: bool = False) -> Iterator[Path]:
    """In the nearest folder that exists, so that a rename can finish the job and a failure leaves no new folder."""
    home = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.is_dir())
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(".partial", ".qsdk-", home, True))
        if guarded:
            command = [sys.executable, "-IS", "-c", _REMOVE_WHEN_INPUT_ENDS, scratch]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        yield Path(scratch, "new")


@contextlib.contextmanager
def staged(path: Path, guarded: bool = False) -> Iterator[Path]:
    """Yields a place to make a file or folder, and renames it to `path` only once it is whole."""
    with _scratch(path.parent, guarded) as draft:
        yield draft
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)


@contextlib.contextmanager
def staged_folder(folder: Path, guarded: bool = False) -> Iterator[Path]:
    """Yields an empty folder, whose files go to `folder` once all are whole. Other files there stay.

    With `guarded`, a second process removes the draft even if this one is killed outright.
    """
    with _scratch(folder, guarded) as draft:
        draft.mkdir()
        yield draft
        files = sorted((file for file in draft.rglob("*") if file.is_file()), key=lambda file: file.suffix == ".json")
        for file in files:  # safetensors makes its files private, whatever the umask
            file.chmod(draft.stat().st_mode & 0o666)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(folder)
            return
        for file in files:
            (place := folder / file.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)


def write_text(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # such as /dev/stdout, which a rename would replace
        path.write_text(text, encoding="utf-8", errors="replace")
        return
    with staged(path.resolve()) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def check_writable(path: Path) -> None:
    """Fails now, and not after the long run whose result goes there."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise InvalidValueError(f"cannot write a file at {path}")
