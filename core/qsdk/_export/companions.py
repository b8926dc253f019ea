"""What goes with a model beside its weights: its tokenizer, its processor, its licence and all else in its folder."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qsdk._checkpoints import folder as kinds
from qsdk._checkpoints.files import fetch, weights_in
from qsdk._checkpoints.hub import HUB_ID, HUB_OPTIONS
from qsdk._checkpoints.readers.gguf.container import read_container
from qsdk._checkpoints.source import Checkpoint
from qsdk._errors import InvalidValueError, NotFoundError
from qsdk._integrations.adapters import LOADING_OPTIONS
from qsdk._integrations.transformers.tokenizer import has_tokenizer, load_tokenizer

NO_TOKENIZER = "none"
_WAY_OUT = "name a tokenizer with --tokenizer, or tokenizer= in Python; none leaves it out"


class Home(NamedTuple):
    """Where a model came from, on this machine."""

    place: Path  # a folder, or one file if only that was named
    weights: list[Path]
    adapter: Path | None = None

    @property
    def folder(self) -> Path:
        return self.place if self.place.is_dir() else self.place.parent

    @property
    def gguf(self) -> Path | None:
        return next((file for file in self.weights if file.suffix.lower() == ".gguf"), None)


def home_of(source: Any, tokenizer_given: bool) -> Home | None:
    """`source` is a Checkpoint or a model. The rest of a hub's repository is downloaded now."""
    if isinstance(source, Checkpoint):
        if source.is_gguf or Path(source.name).exists():
            return Home(source.where if source.is_gguf else Path(source.name), source.files, source.adapter)
        return Home(_downloaded(source.name, source.options), source.files, source.adapter)
    if not (name := getattr(source, "name_or_path", "")):
        return None
    try:
        place = _place_named(name, getattr(source, LOADING_OPTIONS, {}))
    except NotFoundError as error:
        if tokenizer_given:
            return None
        raise NotFoundError(f"cannot find the model's tokenizer and other files ({error}); {_WAY_OUT}") from None
    return Home(place, weights_in(place) if place.is_dir() else [place])


def _place_named(name: str, options: Mapping[str, Any]) -> Path:
    if Path(name).expanduser().exists() or not HUB_ID.fullmatch(name) or "gguf_file" in options:
        return fetch(name, **options)
    return _downloaded(name, options)


def _downloaded(repository: str, options: Mapping[str, Any]) -> Path:
    hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
    return kinds.download_companions(repository, options.get("subfolder", ""), **hub_options)


def check_apart(home: Home, destination: Path) -> None:
    sources = [home.adapter, *home.weights, *(file.resolve().parent for file in home.weights if not home.gguf)]
    for source in (*sources, None if home.gguf else home.folder):
        if source and destination.exists() and source.exists() and destination.samefile(source):
            raise InvalidValueError(f"{destination} holds the source, which would be lost; name another destination")


@dataclasses.dataclass(frozen=True)
class Companions:
    files: Mapping[str, Path]  # to copy, by their names in the result
    tokenizer: Any  # None, a loaded one, a GGUF file, or the folder from which `files` has its own

    def save(self, folder: Path) -> None:
        """After the model, whose own files win."""
        for name, file in self.files.items():
            if not (place := folder / name).exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, place)
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)

    def save_tokenizer(self, folder: Path) -> None:
        if self.tokenizer is not None:
            is_path = isinstance(self.tokenizer, Path)
            (load_tokenizer(self.tokenizer, _WAY_OUT) if is_path else self.tokenizer).save_pretrained(folder)


def companions_of(home: Home | None, given: Any, destination: Path, into_folder: bool) -> Companions:
    """`given` is the tokenizer that was asked for, if any. All that is wrong with it shows now."""
    files = {}
    if home and into_folder and not home.gguf:
        files = kinds.companions(home.place, home.weights, destination)
    if (destination / "README.md").exists():  # people edit the model card
        files.pop("README.md", None)

    tokenizer = _own_tokenizer(home) if given is None else _given_tokenizer(given)
    adapter = home.adapter if home and tokenizer == home.adapter else None
    if given is not None or adapter:
        files = {name: file for name, file in files.items() if not kinds.is_among(name, kinds.TOKENIZER_FILES)}
    if adapter:
        files |= kinds.named(adapter, kinds.TOKENIZER_FILES)
    if into_folder and isinstance(tokenizer, Path) and tokenizer.is_file():
        tokenizer = load_tokenizer(tokenizer, _WAY_OUT)
    return Companions(files, tokenizer)


def _own_tokenizer(home: Home | None) -> Path | None:
    if not home:
        return None
    if home.adapter and has_tokenizer(home.adapter):  # training may have added tokens
        return home.adapter
    if home.gguf:
        return home.gguf if _holds_tokenizer(home.gguf) else None
    return home.folder if has_tokenizer(home.folder) else None


def _holds_tokenizer(file: Path) -> bool:
    return "tokenizer.ggml.tokens" in read_container(file)[0]


def _given_tokenizer(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        if not hasattr(given, "save_pretrained"):
            raise InvalidValueError(f"tokenizer must be a tokenizer, a path or a hub id, not {type(given).__name__}")
        return given
    if given == NO_TOKENIZER:
        return None
    path = Path(given).expanduser()
    if path.is_file() and path.suffix.lower() == ".gguf" and _holds_tokenizer(path):
        return path
    return load_tokenizer(path if path.exists() else str(given), _WAY_OUT)
