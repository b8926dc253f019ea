import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from qsdk._errors import InvalidValueError, describe
from qsdk._files import check_text

Message = Mapping[str, Any]


def chat_prompt(tokenizer: Any, messages: Sequence[Message], **template_options: Any) -> list[int]:
    """Only the template writes special tokens. In a message, the name of one is ordinary text."""
    for number, message in enumerate(messages):
        _check_message(number, message)
    names = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special and token.content[1:]]
    special, seam = re.compile("|".join(map(re.escape, names)) or "(?!)"), secrets.token_hex(16)

    def with_seams(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {with_seams(key): with_seams(item) for key, item in value.items()}
        if isinstance(value, str):
            return special.sub(lambda name: name[0][0] + seam + name[0][1:], value)
        return list(map(with_seams, value)) if isinstance(value, list | tuple) else value

    try:
        options = {"add_generation_prompt": True, **with_seams(template_options), "tokenize": False}
        first, *rest = tokenizer.apply_chat_template(with_seams(list(messages)), **options).split(seam)
    except Exception as error:  # a template refuses by raising whatever it likes
        raise InvalidValueError(f"the chat template does not take these messages: {describe(error)}") from None
    check_text("a message", "".join((first, *rest)))
    # SentencePiece puts a space at the start of a text, but not after a special token.
    pieces = tokenizer([first, *(names[0] + piece for piece in rest)], add_special_tokens=False, verbose=False)
    return [token for index, piece in enumerate(pieces.input_ids) for token in piece[bool(index) :]]


def _check_message(number: int, message: Any) -> None:
    """A template may skip a role that it does not know, and would print a missing content as None."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
        raise InvalidValueError(f'message {number} needs a "role" in lower case, such as "user", not {role!r:.40}')
    if not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
        raise InvalidValueError(f'message {number} needs a text as its "content"')
