"""Reading text, and writing so that no half-made file takes a whole one's place."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

import safetensors.torch
from torch import Tensor

from qsdk._errors import InvalidValueError, require

MAX_TEXT_LENGTH = 64 * 2**20  # characters
_DRAFT_PREFIX, _DRAFT_SUFFIX, _JOURNAL_SUFFIX = ".qsdk-", ".partial", ".calibration"


def read_text(path: Path) -> str:
    """UTF-8, with or without a BOM, and with any line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return read_text_from(file, path)
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None


def read_text_from(file: TextIO, path: object) -> str:
    try:
        text = file.read(MAX_TEXT_LENGTH + 1)
    except UnicodeDecodeError as error:
        cause = f"{error.reason}, at the byte 0x{error.object[error.start]:02x}"
        raise InvalidValueError(f"{path} is not UTF-8 text ({cause}); save it whole, as plain UTF-8") from None
    if len(text) > MAX_TEXT_LENGTH:
        raise InvalidValueError(f"{path} has more than {MAX_TEXT_LENGTH:,} characters, the limit for a text file")
    if "\0" in text:
        raise InvalidValueError(f"{path} is not UTF-8 text (it has zero bytes, as UTF-16 does); save it as plain UTF-8")
    return text


def check_text(name: str, text: str) -> None:
    """For an argument or a line of input. Python keeps each byte that it could not decode as half a character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidValueError(f"{name} is not UTF-8 text, at character {error.start + 1}") from None


def size_in_bytes(name: str, text: str) -> int:
    parse = require("accelerate.utils", name).convert_file_size_to_int
    try:
        return int(text) if text.isdecimal() else parse(text.upper())
    except (ValueError, OverflowError):
        raise InvalidValueError(f"{name} {text} is not a size; write it as 80MB, 1.5GiB or a number of bytes") from None


def save_tensor(tensor: Tensor, file: Path) -> None:
    """Python writes it, because torch's own error for a full disk does not say so."""
    file.write_bytes(safetensors.torch.save({"tensor": tensor.contiguous()}))


def load_tensor(file: Path) -> Tensor:
    return safetensors.torch.load(file.read_bytes())["tensor"]


@contextlib.contextmanager
def writing_to(place: str | Path) -> Iterator[None]:
    """The system's error for a failed write names no file, and so no disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(place)
        raise


@contextlib.contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=prefix) as folder, writing_to(folder):
        yield Path(folder)


def is_draft(path: Path) -> bool:
    """Whether qsdk is writing there, or was killed while it did."""
    return path.name.startswith(_DRAFT_PREFIX) and path.name.endswith((_DRAFT_SUFFIX, _JOURNAL_SUFFIX))


def journal_folder(destination: Path) -> Path:
    """For what outlasts a run that fails or is killed. It is where the drafts are, so it can be written."""
    destination = destination.resolve()
    return _nearest_folder(destination) / f"{_DRAFT_PREFIX}{destination.name[:50]}{_JOURNAL_SUFFIX}"


def _nearest_folder(near: Path) -> Path:
    return next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.is_dir())


@contextlib.contextmanager
def _draft(near: Path) -> Iterator[Path]:
    """In the nearest folder that exists, so that a rename can finish the job and a failure leaves no new folder."""
    home = _nearest_folder(near)
    with tempfile.TemporaryDirectory(_DRAFT_SUFFIX, _DRAFT_PREFIX, home, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch, "new")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a place to make a file or folder, and renames it to `path` only once it is whole."""
    with _draft(path.parent) as draft, writing_to(path):
        yield draft
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)


@contextlib.contextmanager
def staged_folder(folder: Path, outdated: Callable[[set[str]], Iterable[Path]]) -> Iterator[Path]:
    """Yields an empty folder, whose files go to `folder` once all are whole.

    `outdated` is given their names, and says which of the files that are there must go. The others stay.
    """
    with _draft(folder) as draft, writing_to(folder):
        draft.mkdir()
        yield draft
        files = sorted((file for file in draft.rglob("*") if file.is_file()), key=lambda file: file.suffix == ".json")
        for file in files:  # safetensors makes its files private, whatever the umask
            file.chmod(draft.stat().st_mode & 0o666)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(folder)
            return
        places = {file: folder / file.relative_to(draft) for file in files}
        for place in places.values():
            check_writable(place)
        old = set(outdated({file.relative_to(draft).as_posix() for file in files})) - set(places.values())
        for file in old:
            check_not_open(file)
        for file, place in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)
        for file in old:
            file.unlink()
            if file.parent != folder and not any(file.parent.iterdir()):
                file.parent.rmdir()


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
    check_not_open(path)


def check_not_open(path: Path) -> None:
    """Windows neither replaces nor deletes a file that is open. To learn that half way would leave two models mixed."""
    if sys.platform == "win32" and path.is_file():
        try:
            path.replace(path)
        except PermissionError:
            raise InvalidValueError(
                f"{path} is open in a program, such as one that runs it; close that first"
            ) from None
