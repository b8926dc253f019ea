"""The tokenizer that a GGUF file describes. transformers' own reading is slow, and splits some texts differently."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from qsdk._chat.encoding import OPENS_CHAT
from qsdk._chat.tokenizer import Tokenizer
from qsdk._checkpoints.settings import Settings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # tokenizer.ggml.token_type
SPACE = "▁"
NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")


class Splitting(NamedTuple):
    """What `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # applied in turn; no merge crosses what they split
    whole_words: bool = False  # a piece that is a token is taken without merging
    opens: bool = False  # with the first token, unless a key says otherwise


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    word = letters if letters == r"\p{L}" else f"[{letters}]"
    return (rf"{_ENDINGS}|{_LEAD}{word}+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


# DeepSeek's first rule lists the letters that have a case, and leaves these out.
_UNLISTED = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
_UNLISTED += "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U00016e7f\U0001d400-\U0001dfff"
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 olmo mpt": Splitting((_GPT2,)),
        "smollm starcoder refact command-r exaone": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": Splitting(_words("{1,3}"), whole_words=True, opens=True),
        "dbrx smaug-bpe": Splitting(_words("{1,3}")),
        "glm4 glm5": Splitting(_words("{1,3}"), whole_words=True),
        "deepseek-llm": Splitting(_DEEPSEEK),
        "deepseek-v3": Splitting(_DEEPSEEK_V3),
        "qwen2 deepseek-r1-qwen": Splitting(_words("")),
        "qwen35": Splitting(_words("", r"\p{L}\p{M}")),
        "gpt-4o": Splitting(_cased_words("{1,3}", f"{_ENDINGS}?")),
        "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2.removesuffix(r"|\s+"), r"\p{N}+", "[0-9]{3}")),
        "tekken pixtral": Splitting(_cased_words(""), whole_words=True, opens=True),
    }.items()
    for name in names.split()
}


def has_tokenizer(settings: Settings) -> bool:
    return settings.get("tokenizer.ggml.model") not in (None, "none", "no_vocab")


def build_tokenizer(settings: Settings) -> Tokenizer:
    from tokenizers import AddedToken, processors

    kind = settings.word("tokenizer.ggml.model", among=("gpt2", "llama", "gemma4"))
    pieces = kind != "gpt2"
    splitting = None if pieces else SPLITTINGS[settings.word("tokenizer.ggml.pre", among=SPLITTINGS, default="default")]
    texts = _listed(settings, "tokens", list)
    types = _listed(settings, "token_type", array.array, [NORMAL] * len(texts))
    vocabulary = {text: number for number, text in enumerate(texts)}
    tokenizer = _of_bytes(settings, vocabulary, splitting) if splitting else _of_pieces(settings, vocabulary, types)

    def token(role: str, usual: int | None = None) -> str | None:
        number = settings.get(f"tokenizer.ggml.{role}_token_id", default=usual if kind == "llama" else None)
        return texts[number] if type(number) is int and 0 <= number < len(texts) else None

    # Phi-3's markers take the white space after them. No key says so, and llama.cpp goes by the model's name.
    names = f"{settings.get('general.architecture')} {settings.get('general.name')}".lower()
    strips = kind == "llama" and ("phi3" in names or "phi-3" in names)
    tokenizer.add_tokens([
        AddedToken(
            text, special=types[number] != USER_DEFINED, normalized=False,
            rstrip=strips and text not in NEVER_STRIP,
        )
        for text, number in vocabulary.items()
        if text and types[number] in (UNKNOWN, CONTROL, USER_DEFINED)
    ])  # fmt: skip
    roles = {"bos": token("bos", 1), "eos": token("eos", 2), "unk": token("unknown", 0), "pad": token("padding")}
    usual = {"bos": pieces or bool(splitting and splitting.opens), "eos": False}
    ends = {
        role: text
        for role in usual
        if (text := roles[role]) and settings.flag(f"tokenizer.ggml.add_{role}_token", default=usual[role])
    }
    before, after = ([ends[role]] if role in ends else [] for role in usual)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[(text, vocabulary[text]) for text in ends.values()],
    )
    named = {f"{role}_token": text for role, text in roles.items() if text}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([text for text in dict.fromkeys(named.values()) if text not in known])
    return Tokenizer(tokenizer, _templates(settings), named, **{OPENS_CHAT: True} if "bos" in ends else {})


def _listed(settings: Settings, name: str, kind: type, default: list[Any] | None = None) -> Sequence[Any]:
    values = settings.get(key := f"tokenizer.ggml.{name}")
    if values is None and default is not None:
        return default
    if not isinstance(values, kind) or (default is not None and len(values) != len(default)):  # type: ignore[arg-type]
        raise settings.invalid(key, values, "a list" if default is None else "a number for each token")
    return values  # type: ignore[return-value]


def _merges(settings: Settings) -> list[tuple[str, str]]:
    """The first of a pair may itself be a space."""
    return [(text[: (at := text.find(" ", 1))], text[at + 1 :]) for text in _listed(settings, "merges", list)]


def pre_tokenizer(splitting: Splitting) -> Any:
    from tokenizers import Regex, pre_tokenizers

    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _of_bytes(settings: Settings, vocabulary: dict[str, int], splitting: Splitting) -> Any:
    import tokenizers
    from tokenizers import decoders, models, normalizers

    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, _merges(settings), ignore_merges=splitting.whole_words))
    if settings.flag("tokenizer.ggml.normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer(splitting), decoders.ByteLevel()
    return tokenizer


def _of_pieces(settings: Settings, vocabulary: dict[str, int], types: Sequence[int]) -> Any:
    """SentencePiece's. It joins the neighbours that make the best piece, which is BPE with merges in that order."""
    import tokenizers
    from tokenizers import decoders, models, normalizers

    if settings.get("tokenizer.ggml.model") == "llama":
        scores = _listed(settings, "scores", array.array, [0.0] * len(types))
        best_first = sorted(
            (text for text in vocabulary if len(text) <= 256), key=lambda text: -scores[vocabulary[text]]
        )
        cuts = ((text[:at], text[at:]) for text in best_first for at in range(len(text) - 1, 0, -1))
        merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    else:
        merges = _merges(settings)
    unknown = next((text for text, number in vocabulary.items() if types[number] == UNKNOWN), None)
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefixed = settings.flag("tokenizer.ggml.add_space_prefix", default=settings.get("tokenizer.ggml.model") == "llama")
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return tokenizer


def _templates(settings: Settings) -> str | dict[str, str] | None:
    prefix = "tokenizer.chat_template"
    keys = (key for key in settings.raw if key == prefix or key.startswith(f"{prefix}."))
    found = {key[len(prefix) + 1 :] or "default": settings.raw[key] for key in keys}
    # A name becomes a file's when the tokenizer is saved.
    found = {name: text for name, text in found.items() if isinstance(text, str) and name.isidentifier()}
    return found if found.keys() - {"default"} else found.get("default")
