"""From a tokenizer to GGUF's keys. They are read back as llama.cpp reads them, and compared with the tokenizer."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from qsdk._chat import gguf_tokenizer as kinds
from qsdk._checkpoints.readers.gguf.architecture import Config
from qsdk._checkpoints.readers.gguf.container import read_container
from qsdk._checkpoints.readers.gguf.model import SAMPLING, STOP_TEXTS
from qsdk._errors import InvalidValueError
from qsdk._export.gguf.keys import as_read
from qsdk._integrations.transformers.tokenizer import in_transformers, load_tokenizer

_TEXT = (
    "It's I'LL CamelCaseWord,  12345 6.78 1/2 a.b\n\n\tif x<=y:\r\n  //\n/ end?! naïve नमस्ते 你好 ½ 🙂  "
    "\ndef f(x):\n    if x:\n        return   x\n"
)
_WAY_OUT = "--tokenizer none leaves it out"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_STOP_ROLES = ("eos", "eot", "eom")
# Gemma 4's. llama.cpp prints no control token, and its chat parser needs these.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')


class Written(NamedTuple):
    keys: Config
    differences: list[str]  # what llama.cpp would do otherwise than the tokenizer


def tokenizer_keys(source: Any, rows: int, stops: list[int]) -> Written:
    if source is None:
        return Written({"tokenizer.ggml.model": "none"}, [])
    if isinstance(source, Path) and source.suffix.lower() == ".gguf":
        keys = read_container(source)[0]  # the name too says how llama.cpp tokenizes
        return Written({key: keys[key] for key in keys if key.startswith("tokenizer.") or key == "general.name"}, [])
    tokenizer = load_tokenizer(source, _WAY_OUT) if isinstance(source, Path) else source
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise InvalidValueError(
            f"qsdk writes BPE and SentencePiece tokenizers, and this is {model.get('type')}; {_WAY_OUT}"
        )
    known = {number: text for text, number in tokenizer.get_vocab().items()}
    if any(number >= rows and number not in tokenizer.added_tokens_decoder for number in known):
        raise InvalidValueError(f"the tokenizer has {len(known)} tokens, but the model has {rows}; see --tokenizer")

    roles, unstopped = _roles(tokenizer, known, stops)
    plain, whole = tokenizer("a", add_special_tokens=False).input_ids, tokenizer("a").input_ids
    own = {
        **(_of_pieces(tokenizer, model, known, rows) if model.get("byte_fallback") else _of_bytes(backend, model)),
        "add_bos_token": whole[: len(plain)] != plain,
        "add_eos_token": whole[-len(plain) :] != plain,
        "clean_spaces": False,
        **{f"{role}_token_id": number for role, number in roles.items() if number is not None and number < rows},
    }
    keys, differences = _with_vocabulary(own, tokenizer, model, known, rows)
    if unstopped:
        differences.append(f"it would not stop at the tokens {unstopped}")
    if model.get("byte_fallback") and sum(bool(_BYTE.fullmatch(text)) for text in known.values()) < 256:
        differences.append("it fails on a character whose bytes have no tokens")
    return Written(keys | _templates(tokenizer.chat_template), differences)


def _roles(tokenizer: Any, known: dict[int, str], stops: list[int]) -> tuple[dict[str, int | None], list[int]]:
    """With the stop tokens that llama.cpp would miss. It has three keys for them, and knows some by their text."""
    ends = list(dict.fromkeys(number for number in (tokenizer.eos_token_id, *stops) if number is not None))
    ends[1:] = sorted(ends[1:], key=lambda number: known.get(number) in STOP_TEXTS)
    roles = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    roles |= dict(zip(_STOP_ROLES, ends, strict=False))
    return roles, [number for number in ends[len(_STOP_ROLES) :] if known.get(number) not in STOP_TEXTS]


def _with_vocabulary(own: Config, tokenizer: Any, model: Config, known: dict[int, str], rows: int) -> Written:
    """An added token may stand for other text than its own, as Gemma's ▁▁ does for two spaces.

    llama.cpp's converter writes that text, which is then matched before any merging. If the tokenizer only ever
    reaches the token by merging, it is written as an ordinary one.
    """
    added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if number < rows}
    spellings = {number: _spelling(tokenizer, number) for number, token in added.items() if not token.special}
    respelt = {number: text for number, text in spellings.items() if text != known[number]}
    strips = any(token.rstrip for token in added.values()) and {"</s>", *kinds.NEVER_STRIP} <= {*known.values()}

    def kind(number: int) -> int:
        if number not in known:
            return kinds.UNUSED
        if number not in added:
            return kinds.BYTE if model.get("byte_fallback") and _BYTE.fullmatch(known[number]) else kinds.NORMAL
        if not added[number].special or known[number] in _SHOWN:
            return kinds.USER_DEFINED
        return kinds.UNKNOWN if known[number] == model.get("unk_token") else kinds.CONTROL

    def attempt(as_ordinary: bool) -> Written | None:
        texts = known if as_ordinary else known | respelt
        tokens = [texts.get(number, f"[PAD{number}]") for number in range(rows)]
        types = [kinds.NORMAL if as_ordinary and number in respelt else kind(number) for number in range(rows)]
        keys = {
            f"tokenizer.ggml.{name}": value for name, value in {**own, "tokens": tokens, "token_type": types}.items()
        }
        keys |= {"general.name": "phi3"} if strips and own["model"] == "llama" else {}
        written = in_transformers(kinds.build_tokenizer(as_read(keys)))
        if len(set(tokens)) < rows or written.encode(_TEXT) != tokenizer.encode(_TEXT):
            return None
        return Written(keys, _differences(written, tokenizer, [spellings.get(n, known[n]) for n in added]))

    attempts = [written for written in map(attempt, (False, True) if respelt else (False,)) if written]
    if not attempts:
        raise InvalidValueError(f"this tokenizer has a rule that GGUF cannot state; {_WAY_OUT}")
    return min(attempts, key=lambda written: len(written.differences))


def _spelling(tokenizer: Any, number: int) -> str:
    """What the token prints as. Another comes first, since a decoder may take a space off the start."""
    backend, start = tokenizer.backend_tokenizer, tokenizer("a", add_special_tokens=False).input_ids
    text = backend.decode([*start, number]).removeprefix(backend.decode(start))
    return text if text and "\ufffd" not in text else backend.id_to_token(number)


def _differences(written: Any, tokenizer: Any, added: list[str]) -> list[str]:
    """Of the text around added tokens."""
    texts = [text for token in added for text in (f"a {token}a", f"a{token}\nthe{token}{token}the")] or ["a"]
    ours, theirs = (each(texts, add_special_tokens=False, verbose=False).input_ids for each in (written, tokenizer))
    unlike = (text for text, mine, right in zip(texts, ours, theirs, strict=True) if mine != right)
    return [f"it would split {text[:80]!r} into other tokens"] if (text := next(unlike, "")) else []


def _of_bytes(backend: Any, model: Config) -> Config:
    pieces = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(_TEXT)
    alike = [
        name for name, rule in kinds.SPLITTINGS.items() if kinds.pre_tokenizer(rule).pre_tokenize_str(_TEXT) == pieces
    ]
    if not alike:
        raise InvalidValueError(f"this tokenizer splits text by a rule that qsdk cannot name to llama.cpp; {_WAY_OUT}")
    if not model["merges"]:
        raise InvalidValueError(f"this tokenizer has no merges, and llama.cpp needs some; {_WAY_OUT}")
    name = min(alike, key=lambda name: kinds.SPLITTINGS[name].whole_words != bool(model.get("ignore_merges")))
    keys = {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"]))}
    composes = backend.normalizer and backend.normalizer.normalize_str("e\u0301") == "é"
    return keys | ({"normalizer.nfc": True} if composes else {})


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
