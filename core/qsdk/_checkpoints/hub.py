"""Downloads as few of a repository's files as hold the model."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qsdk._errors import CheckpointError, NotFoundError, require

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "tqdm_class")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# owner/repo:Q4_K_M as llama.cpp and Ollama take it, or owner/repo/file.gguf
GGUF_ID = re.compile(
    r"(?:hf\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<type>\w[\w.-]*)|/(?P<file>(?:\w[\w.-]*/)*\w[\w.-]*\.gguf))"
)
SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.)")
_POOLING = ("modules.json", "config_sentence_transformers.json", "*_Dense/*")
_ALWAYS = ("*config.json", "*.index*.json", "adapter_model.*", "*.jinja", "spk_dict.pt", "qsdk_base.*", *_POOLING)


def download_gguf(name: re.Match[str], options: dict[str, Any]) -> Path:
    """The file that a GGUF_ID names, or the first of its parts."""
    repository, kind = name["repository"], name["type"]
    patterns = [SHARD.sub("-*", name["file"])] if name["file"] else _patterns_of(kind)
    folder = _snapshot(repository, "", [*patterns, ".gitattributes"], ["*mmproj*"], options)  # or it warns of no match
    held = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf") if "mmproj" not in file.name)
    found = [file for file in held if any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)]
    if not found:
        raise NotFoundError(f"{repository} has no {name['file'] or f'GGUF file whose name ends in {kind}'}")
    if len({SHARD.sub("", file) for file in found}) > 1:
        raise CheckpointError(f"{repository} has {', '.join(found)}; name one, as in {repository}/{found[0]}")
    return folder / found[0]


def _patterns_of(kind: str) -> list[str]:
    """In any letter case, and as a whole word, so that F16 does not take BF16."""
    letters = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in kind.removesuffix(".gguf"))
    return [f"{start}{letters}{part}.gguf" for start in ("", "*[-._/]") for part in ("", "-?????-of-?????")]


def download(repository: str, subfolder: str, choices: list[list[str]], options: dict[str, Any]) -> Path:
    """Takes the first of `choices` that matches a file. Each is a list of patterns."""
    for patterns in choices:
        folder = _snapshot(repository, subfolder, (*patterns, *_ALWAYS), (), options)
        if any(any((folder / subfolder).glob(pattern)) for pattern in patterns):
            return folder
    way_out = f"for a GGUF file add its type, as in {repository}:Q4_K_M, or pass gguf_file="
    raise NotFoundError(f"{repository} has no weights under the usual names; {way_out}")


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
