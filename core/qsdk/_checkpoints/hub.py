"""Downloads as few of a repository's files as hold the model."""

import re
from pathlib import Path
from typing import Any

from qsdk._errors import NotFoundError, require

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "tqdm_class")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ALWAYS = ("*config.json", "*.index*.json", "adapter_model.*", "*.jinja", "spk_dict.pt")


def download(repository: str, subfolder: str, choices: list[list[str]], options: dict[str, Any]) -> Path:
    """Takes the first of `choices` that matches a file. Each is a list of patterns."""
    hub = require("huggingface_hub", f"{repository} is no local path, and downloading it")
    for patterns in choices:
        wanted = [f"{subfolder}/{pattern}".lstrip("/") for pattern in (*patterns, *_ALWAYS)]
        try:
            folder = Path(hub.snapshot_download(repository, allow_patterns=wanted, **options))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise NotFoundError(f"{repository} is no local path, and the hub did not give it: {cause}") from None
        if any(any((folder / subfolder).glob(pattern)) for pattern in patterns):
            return folder
    raise NotFoundError(f"{repository} has no weights under the usual names; for a GGUF file pass gguf_file=")


def snapshot_in(cached: Path) -> Path:
    """The hub's cache has a folder for each repository, and the files are two levels further down."""
    snapshots, main = sorted(cached.glob("snapshots/*")), cached / "refs" / "main"
    current = [folder for folder in snapshots if main.is_file() and folder.name == main.read_text().strip()]
    if len(current or snapshots) > 1:
        raise NotFoundError(f"{cached} holds several revisions; name one of the folders in its snapshots")
    return (current or snapshots or [cached])[0]
