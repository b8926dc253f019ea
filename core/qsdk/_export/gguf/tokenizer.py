"""From a tokenizer to GGUF's keys. They are then read back, and must split a hard text as the tokenizer does."""

import json
import re
from pathlib import Path
from typing import Any

from qsdk._checkpoints.readers.gguf.architecture import Config
from qsdk._checkpoints.readers.gguf.container import read_container
from qsdk._checkpoints.readers.gguf.model import SAMPLING
from qsdk._errors import InvalidValueError, warn
from qsdk._export.gguf.keys import as_read
from qsdk._integrations.transformers import gguf_tokenizer as kinds
from qsdk._integrations.transformers.tokenizer import load_tokenizer

_TEXT = "It's I'LL CamelCaseWord,  12345 6.78 1/2 a.b\n\n\tif x<=y:\r\n  //\n/ end?! naïve नमस्ते 你好 ½ 🙂  "
_WAY_OUT = "--tokenizer none leaves it out"
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def tokenizer_keys(source: Any, rows: int, stops: list[int]) -> Config:
    if source is None:
        return {"tokenizer.ggml.model": "none"}
    if isinstance(source, Path) and source.suffix.lower() == ".gguf":
        return {key: value for key, value in read_container(source)[0].items() if key.startswith("tokenizer.")}
    tokenizer = load_tokenizer(source, _WAY_OUT) if isinstance(source, str | Path) else source
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise InvalidValueError(
            f"qsdk writes BPE and SentencePiece tokenizers, and this is {model.get('type')}; {_WAY_OUT}"
        )
    known, added = {number: text for text, number in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    if any(number >= rows and number not in added for number in known):
        raise InvalidValueError(f"the tokenizer has {len(known)} tokens, but the model has {rows}; see --tokenizer")

    def kind(number: int) -> int:
        if number in added:
            special = kinds.UNKNOWN if known[number] == model.get("unk_token") else kinds.CONTROL
            return special if added[number].special else kinds.USER_DEFINED
        return kinds.UNUSED if number not in known else kinds.BYTE if _BYTE.fullmatch(known[number]) else kinds.NORMAL

    plain, whole = tokenizer("a", add_special_tokens=False).input_ids, tokenizer("a").input_ids
    roles = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ends = list(dict.fromkeys(number for number in (tokenizer.eos_token_id, *stops) if number is not None))
    roles |= dict(zip(("eos", "eot", "eom"), ends, strict=False))
    if len(ends) > 3:
        warn(f"GGUF has keys for three stop tokens, so llama.cpp stops at {ends[3:]} only if it knows their text")
    own = {
        **(_of_pieces(tokenizer, model, known, rows) if model.get("byte_fallback") else _of_bytes(backend, model)),
        "tokens": [known.get(number, f"[PAD{number}]") for number in range(rows)],
        "token_type": list(map(kind, range(rows))),
        "add_bos_token": whole[: len(plain)] != plain,
        "add_eos_token": whole[-len(plain) :] != plain,
        **{f"{role}_token_id": number for role, number in roles.items() if number is not None and number < rows},
    }
    keys = {f"tokenizer.ggml.{name}": value for name, value in own.items()}
    written = kinds.build_tokenizer(as_read(keys))
    if written.encode(_TEXT) != tokenizer.encode(_TEXT):
        raise InvalidValueError(f"this tokenizer has a rule that GGUF cannot state; {_WAY_OUT}")
    if tokenizer.eos_token and written.encode(turn := f"a {tokenizer.eos_token}a") != tokenizer.encode(turn):
        warn("GGUF cannot state how this tokenizer treats spaces beside a special token, so llama.cpp differs there")
    return keys | _templates(tokenizer.chat_template)


def _of_bytes(backend: Any, model: Config) -> Config:
    pieces = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(_TEXT)
    alike = [
        name for name, rule in kinds.SPLITTINGS.items() if kinds.pre_tokenizer(rule).pre_tokenize_str(_TEXT) == pieces
    ]
    if not alike:
        raise InvalidValueError(f"this tokenizer splits text by a rule that qsdk cannot name to llama.cpp; {_WAY_OUT}")
    name = min(alike, key=lambda name: kinds.SPLITTINGS[name].whole_words != bool(model.get("ignore_merges")))
    return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"]))}


def _of_pieces(tokenizer: Any, model: Config, known: dict[int, str], rows: int) -> Config:
    """A piece scores by the first merge that makes it."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(known.get(number), len(model["merges"]))) for number in range(rows)]
    return {"model": "llama", "scores": scores, "add_space_prefix": tokenizer.tokenize("a")[0].startswith(kinds.SPACE)}


def _templates(templates: str | dict[str, str] | None) -> Config:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates} if templates else {}
    keys: Config = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})


def sampling_keys(generation: Any) -> Config:
    values = {key: getattr(generation, name, None) for name, key in SAMPLING.items()}
    return {
        f"general.sampling.{key}": (int if key == "top_k" else float)(v) for key, v in values.items() if v is not None
    }
