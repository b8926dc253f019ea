import contextlib
from pathlib import Path
from typing import Any

from qsdk._chat import gguf_tokenizer
from qsdk._chat.tokenizer import Tokenizer, read_folder
from qsdk._checkpoints.files import fetch
from qsdk._checkpoints.folder import VOCABULARY_FILES, named
from qsdk._checkpoints.hub import GGUF_ID
from qsdk._checkpoints.readers.gguf.container import read_container
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Checkpoint
from qsdk._errors import CheckpointError, InvalidValueError, NoTokenizerError, describe, require
from qsdk._integrations.transformers.logs import plain_logs

_REMEDY = "name one with --tokenizer"


def tokenizer_source(checkpoint: Checkpoint) -> str | Path:
    """A hub model's tokenizer was not downloaded with its weights, unless it is inside them."""
    if checkpoint.adapter and has_tokenizer(checkpoint.adapter):  # training may have added tokens
        return checkpoint.adapter
    return checkpoint.where if checkpoint.is_gguf or Path(checkpoint.name).exists() else checkpoint.name


def has_tokenizer(folder: Path) -> bool:
    return bool(named(folder, VOCABULARY_FILES))


def load_tokenizer(source: str | Path, remedy: str = _REMEDY) -> Any:
    """transformers'. `source` is a folder, a hub id, or a file of weights, whose tokenizer is inside or beside it."""
    return in_transformers(_load(source, remedy, None, quick=False))


def quick_tokenizer(source: str | Path, remedy: str = _REMEDY, checkpoint: Checkpoint | None = None) -> Any:
    """For the engine: qsdk's own kind where that serves. A `checkpoint` saves reading its header again."""
    return _load(source, remedy, checkpoint.header if checkpoint and checkpoint.where == source else None, quick=True)


def in_transformers(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, Tokenizer):
        return tokenizer
    return require("transformers", "a whole tokenizer").PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=tokenizer.chat_template,
        clean_up_tokenization_spaces=False,
        **tokenizer.special_tokens_map,
        **tokenizer.init_kwargs,
    )


def _load(source: str | Path, remedy: str, header: Settings | None, quick: bool) -> Any:
    require("tokenizers", "running a model")
    place = path = fetch(source) if GGUF_ID.fullmatch(str(source)) else Path(source).expanduser()
    if path.is_dir() and not has_tokenizer(path):
        path = next(path.glob("*.gguf"), path)
    is_gguf = path.is_file() and path.suffix.lower() == ".gguf"
    place = place.parent if place.is_file() else place
    if path.exists() and not (is_gguf or has_tokenizer(place)):  # transformers would make up an empty one
        raise NoTokenizerError(f"{place} has no tokenizer files; {remedy}")
    with contextlib.suppress(Exception):  # transformers then has its turn, and says what is wrong
        if quick and not is_gguf and path.exists() and (own := read_folder(place)):
            return own
    try:
        tokenizer = _of_gguf(path, header) if is_gguf else _of_transformers(str(place if path.exists() else source))
    except Exception as error:
        cause = describe(error).partition("\n")[0]
        raise CheckpointError(f"cannot load a tokenizer from {source} ({cause}); {remedy}") from None
    if tokenizer is None:
        raise NoTokenizerError(f"{path} has no tokenizer; {remedy}")
    if not is_gguf and len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        raise CheckpointError(f"the tokenizer in {source} has no vocabulary; {remedy}")
    return tokenizer


def _of_gguf(file: Path, header: Settings | None) -> Tokenizer | None:
    header = header or Settings(read_container(file)[0], file)
    return gguf_tokenizer.build_tokenizer(header) if gguf_tokenizer.has_tokenizer(header) else None


@plain_logs()
def _of_transformers(name: str) -> Any:
    return require("transformers", "running a model").AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def opening_tokens(tokenizer: Any) -> list[int]:
    """What it puts before any text. Some models make no sense without it."""
    first = tokenizer("a").input_ids[:1]
    return first if first[0] in (tokenizer.bos_token_id, getattr(tokenizer, "cls_token_id", None)) else []


def check_known(model: Any, largest: int) -> None:
    """`largest` is the highest id that the tokenizer gave."""
    if largest >= (known := model.get_input_embeddings().num_embeddings):
        raise InvalidValueError(f"the tokenizer gives token {largest}, but the model has {known}; see --tokenizer")
