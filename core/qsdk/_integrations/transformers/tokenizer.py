from pathlib import Path
from typing import Any

from qsdk._checkpoints.files import fetch
from qsdk._checkpoints.folder import VOCABULARY_FILES, named
from qsdk._checkpoints.hub import GGUF_ID
from qsdk._checkpoints.source import Checkpoint
from qsdk._errors import CheckpointError, InvalidValueError, NoTokenizerError, describe, require
from qsdk._integrations.transformers.gguf_tokenizer import read_tokenizer
from qsdk._integrations.transformers.logs import plain_logs


def tokenizer_source(checkpoint: Checkpoint) -> str | Path:
    """A hub model's tokenizer was not downloaded with its weights, unless it is inside them."""
    if checkpoint.adapter and has_tokenizer(checkpoint.adapter):  # training may have added tokens
        return checkpoint.adapter
    return checkpoint.where if checkpoint.is_gguf or Path(checkpoint.name).exists() else checkpoint.name


def has_tokenizer(folder: Path) -> bool:
    return bool(named(folder, VOCABULARY_FILES))


@plain_logs()
def load_tokenizer(source: str | Path, remedy: str = "name one with --tokenizer") -> Any:
    """`source` is a folder, a hub id, or a file of weights, whose tokenizer is inside it or beside it."""
    transformers = require("transformers", "running a model")
    place = path = fetch(source) if GGUF_ID.fullmatch(str(source)) else Path(source).expanduser()
    if path.is_dir() and not has_tokenizer(path):
        path = next(path.glob("*.gguf"), path)
    is_gguf = path.is_file() and path.suffix.lower() == ".gguf"
    place = place.parent if place.is_file() else place
    if path.exists() and not (is_gguf or has_tokenizer(place)):  # transformers would make up an empty one
        raise NoTokenizerError(f"{place} has no tokenizer files; {remedy}")
    try:
        name = str(place if path.exists() else source)
        tokenizer = (
            read_tokenizer(path)
            if is_gguf
            else transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        )
    except Exception as error:
        cause = describe(error).partition("\n")[0]
        raise CheckpointError(f"cannot load a tokenizer from {source} ({cause}); {remedy}") from None
    if tokenizer is None:
        raise NoTokenizerError(f"{path} has no tokenizer; {remedy}")
    if not is_gguf and len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        raise CheckpointError(f"the tokenizer in {source} has no vocabulary; {remedy}")
    return tokenizer


def opening_tokens(tokenizer: Any) -> list[int]:
    """What it puts before any text. Some models make no sense without it."""
    first = tokenizer("a").input_ids[:1]
    return first if first[0] in (tokenizer.bos_token_id, getattr(tokenizer, "cls_token_id", None)) else []


def check_known(model: Any, largest: int) -> None:
    """`largest` is the highest id that the tokenizer gave."""
    if largest >= (known := model.get_input_embeddings().num_embeddings):
        raise InvalidValueError(f"the tokenizer gives token {largest}, but the model has {known}; see --tokenizer")
