"""Where a backend keeps the settings that it has tuned on this machine."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from qsdk._errors import warn
from qsdk._files import write_text

Settings = TypeVar("Settings")
MAX_BYTES = 2**20


def tuned_file(backend: str, device: str) -> Path:
    """`device` is any text that tells apart what needs settings of its own."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "qsdk" / backend / (re.sub(r"\W+", "-", device) + ".json")


def read_tuned(file: Path, parse: Callable[[Any], Settings]) -> Settings | None:
    """None if there are none. A damaged file, or one that `parse` raises for, is ignored with a warning."""
    try:
        with file.open("rb") as stream:
            return parse(json.loads(stream.read(MAX_BYTES)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
        warn(f"ignoring the tuned settings in {file}: {error}; run qsdk bench --tune again")
        return None


def write_tuned(file: Path, settings: Any) -> None:
    """Anything that JSON holds. Another process reads the old settings or the new ones."""
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, json.dumps(settings, indent=1) + "\n")
