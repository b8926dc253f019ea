"""Downloads as few of a repository's files as hold the model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qsdk._errors import NotFoundError, require

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "tqdm_class")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ALWAYS = ("*config.json", "*.index*.json", "adapter_model.*", "*.jinja", "spk_dict.pt", "qsdk_base.*")


def download(repository: str, subfolder: str, choices: list[list[str]], options: dict[str, Any]) -> Path:
    """Takes the first of `choices` that matches a file. Each is a list of patterns."""
    for patterns in choices:
        folder = _snapshot(repository, subfolder, (*patterns, *_ALWAYS), (), options)
        if any(any((folder / subfolder).glob(pattern)) for pattern in patterns):
            return folder
    raise NotFoundError(f"{repository} has no weights under the usual names; for a GGUF file pass gguf_file=")


def download_all_but(repository: str, subfolder: str, unwanted: Sequence[str], options: dict[str, Any]) -> Path:
    """Nor the model's own weights, which lie at the top."""
    _snapshot(repository, subfolder, ["*"], (*unwanted, "*.safetensors", "*.bin"), options)
    inner = ["*/*.safetensors", "*/*.bin", *_ALWAYS]  # the hub's library warns if nothing matches
    return _snapshot(repository, subfolder, inner, unwanted, options) / subfolder


def _snapshot(
    repository: str, subfolder: str, wanted: Sequence[str], unwanted: Sequence[str], options: dict[str, Any]
) -> Path:
    hub = require("huggingface_hub", f"{repository} is no local path, and downloading it")
    allowed, ignored = ([f"{subfolder}/{pattern}".lstrip("/") for pattern in each] for each in (wanted, unwanted))
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=allowed, ignore_patterns=ignored, **options))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise NotFoundError(f"{repository} is no local path, and the hub did not give it: {cause}") from None


def snapshot_in(cached: Path) -> Path:
    """For one repository's folder in the hub's cache: the folder that has its files."""
    cache = require("huggingface_hub", f"reading {cached}").scan_cache_dir(cached.absolute().parent)
    repositories = (each for each in cache.repos if each.repo_path.name == cached.name)
    revisions = [revision for repository in repositories for revision in repository.revisions]
    current = [revision for revision in revisions if "main" in revision.refs] or revisions
    if len(current) > 1:
        raise NotFoundError(f"{cached} holds several revisions; name one of the folders in its snapshots")
    return current[0].snapshot_path if current else cached
