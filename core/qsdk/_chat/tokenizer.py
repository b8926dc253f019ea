"""A tokenizer on the tokenizers library alone, since importing transformers takes seconds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qsdk._chat.encoding import OPENS_CHAT
from qsdk._checkpoints.stored import read_json
from qsdk._files import read_text

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_AS_IN_THE_FILE = ("TokenizersBackend", "PreTrainedTokenizer")
_CHANGES = ("add_prefix_space", "split_special_tokens", "fix_mistral_regex", "from_slow", "auto_map")
_FLAGS = ("content", "lstrip", "rstrip", "single_word", "normalized", "special")


class Encoded(NamedTuple):
    input_ids: list[int]


class Tokenizer:
    """As much of transformers' interface as the engine uses, so that either kind serves."""

    def __init__(self, backend: Any, chat_template: Any, named: Mapping[str, str], **settings: Any) -> None:
        """`named` has the special tokens that a template knows, such as bos_token."""
        backend.no_padding()
        backend.no_truncation()
        self.backend_tokenizer, self.chat_template = backend, chat_template
        self.special_tokens_map, self.init_kwargs = dict(named), settings
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.bos_token, self.eos_token = named.get("bos_token"), named.get("eos_token")
        self.eos_token_id, self.unk_token_id = (
            backend.token_to_id(named[role]) if role in named else None for role in ("eos_token", "unk_token")
        )
        self._length = backend.get_vocab_size()

    def __len__(self) -> int:
        return self._length

    def __call__(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> Encoded:
        (encoding,) = self.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return Encoded(encoding.ids)

    def decode(
        self, tokens: Sequence[int], skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        return self.backend_tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens)

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()


def read_folder(folder: Path) -> Tokenizer | None:
    """None unless its tokenizer.json is the whole tokenizer. transformers amends some from the files beside it."""
    from tokenizers import Tokenizer as Backend

    files = [folder / name for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")]
    if not (files[0].is_file() and files[1].is_file()):
        return None
    backend, settings = Backend.from_str(read_text(files[0])), read_json(files[1])
    older = read_json(files[2]) if files[2].is_file() and "added_tokens_decoder" not in settings else {}
    settings |= older
    if type(backend.model).__name__ != "BPE" or any(map(settings.get, _CHANGES)) or not _split_alike(backend, settings):
        return None
    added, named = backend.get_added_tokens_decoder(), dict(_named(settings))
    for number, token in settings.get("added_tokens_decoder", {}).items():
        if any(getattr(added.get(int(number)), flag, None) != token.get(flag) for flag in _FLAGS):
            return None
    lists = (settings.get(name) or () for name in ("additional_special_tokens", "extra_special_tokens"))
    wanted = {*named.values(), *(_text(token) for listed in lists if isinstance(listed, list) for token in listed)}
    if (folder / "added_tokens.json").is_file():
        wanted |= read_json(folder / "added_tokens.json").keys()
    if not wanted <= {token.content for token in added.values()}:
        return None
    return Tokenizer(backend, _templates(folder, settings), named, **{OPENS_CHAT: settings.get(OPENS_CHAT)})


def _split_alike(backend: Any, settings: Mapping[str, Any]) -> bool:
    """Makes it split a text as its class does in transformers, if that is known. Every loader then gives one result."""
    from tokenizers import pre_tokenizers

    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if kind in _AS_IN_THE_FILE or settings.get("backend") == "tokenizers":
        return True
    splitter = json.loads(backend.pre_tokenizer.__getstate__())
    steps = [step.get("pattern", {}).get("Regex", step["type"]) for step in splitter.get("pretokenizers", [splitter])]
    if kind == "GPT2Tokenizer" and steps in (["ByteLevel"], ["Digits", "ByteLevel"]) and not backend.normalizer:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # that class drops the digits' step
        return True
    return kind == "Qwen2Tokenizer" and steps == [QWEN2_WORDS, "ByteLevel"] and repr(backend.normalizer) == "NFC()"


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, Mapping) else token


def _named(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    inner = (settings.get(name) for name in ("extra_special_tokens", "model_specific_special_tokens"))
    for holder in (settings, *(each for each in inner if isinstance(each, Mapping))):
        texts = ((name, _text(token)) for name, token in holder.items() if name.endswith("_token"))
        yield from ((name, text) for name, text in texts if isinstance(text, str))


def _templates(folder: Path, settings: Mapping[str, Any]) -> str | dict[str, str] | None:
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (usual := folder / "chat_template.jinja").is_file():
        files["default"] = usual
    found: Any = {name: read_text(file) for name, file in files.items()} or settings.get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}
    return found["default"] if isinstance(found, dict) and found.keys() == {"default"} else found
