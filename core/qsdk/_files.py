"""Reading text as people save it, and writing so that no half-made file is ever left."""

import codecs
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qsdk._errors import InvalidValueError

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, UTF-16 with one (as PowerShell writes), or else Windows-1252."""
    try:
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size, MAX_TEXT_BYTES) + 1)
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
def staged(path: Path) -> Iterator[Path]:
    """Yields a place to make a file or folder, and renames it to `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch, "new")
        Path(scratch, "new").replace(path)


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
