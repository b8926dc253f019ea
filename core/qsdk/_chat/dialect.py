"""How a model writes thoughts and calls, learned by rendering turns with its template."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qsdk._chat import markers
from qsdk._chat.calls import Call, CallFormat, Pairs
from qsdk._chat.encoding import any_of
from qsdk._chat.markers import after, atoms, before, shared

Message = Mapping[str, Any]
Render = Callable[..., str]  # of messages and the template's variables. It gives "" if the template refuses.

# Words that no template has. The keys are in order, since some templates sort them.
QUESTION, TEXT, THOUGHT, FIRST, SECOND = "Qzquestion", "Qztext", "Qzthought", "qzfirst", "qzsecond"
CALL_ID = "918273645"
_ARGUMENTS: dict[str, Any] = {"qza": "Qzvalue", "qzb": 7531, "qzc": "Qzlast"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": key}
        for key, value in _ARGUMENTS.items()
    },
    "required": ["qza"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Qztool", "parameters": _PARAMETERS}}
    for name in (FIRST, SECOND)
]
ASKED = {"role": "user", "content": QUESTION}

# Some templates never write a thought or a call back. They only cut it out of a turn, or describe it to the model.
_NAMED_THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>"))
_NAMED_CALLS = {
    "<tool_call>": CallFormat(
        '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
    ),
    "<|tool_call|>": CallFormat('<|tool_call|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]"),
}


@dataclass(frozen=True)
class Dialect:
    thought: tuple[str, str] | None = None  # its open and close
    text_open: str = ""  # what stands before the text, as a channel does
    skipped: tuple[str, ...] = ()  # further markers that are no part of the text
    calls: tuple[CallFormat, ...] = ()  # a call that is forced takes the first
    shows_calls: bool = False  # the template writes those of the history itself
    header: str = ""  # between the user's words and every reply

    @property
    def written(self) -> str:
        """All its markers."""
        formats = (repr(dataclasses.astuple(each)) for each in self.calls)
        return " ".join((*(self.thought or ()), self.text_open, *self.skipped, *formats))


def turn(text: str = "", thought: str = "", calls: Sequence[Call] = ()) -> dict[str, Any]:
    listed = [{"id": CALL_ID, "type": "function", "function": call._asdict()} for call in calls]
    optional = {"reasoning_content": thought, "tool_calls": listed}
    return {"role": "assistant", "content": text} | {name: value for name, value in optional.items() if value}


ONE_CALL = [Call(FIRST, _ARGUMENTS)]


def learn(render: Render, source: str, ends: Collection[str]) -> Dialect:
    """`source` is the template's text, and `ends` are the names of the tokens that end a reply."""

    def tail(*messages: Message, **options: Any) -> str:
        return render([ASKED, *messages], **{"enable_thinking": True} | options).rpartition(QUESTION)[2]

    plain, thinking = tail(turn(TEXT)), tail(turn(TEXT, THOUGHT))
    if TEXT not in plain:
        return Dialect()
    earlier = tail(turn(TEXT), {"role": "user", "content": "?"})
    leads = (re.split(f"{THOUGHT}|{TEXT}", each)[0] for each in (plain, thinking, earlier) if TEXT in each)
    header = shared(prompt := tail(add_generation_prompt=True), *leads)

    def reply(rendered: str) -> str:
        """From where the model takes over."""
        return after(rendered, header)

    def cut(rest: str) -> str:
        return re.split(any_of(ends), rest)[0]

    calling = reply(tail(turn("", THOUGHT, ONE_CALL), tools=TOOLS)).partition(FIRST)[0]
    openers = reply(prompt).lstrip(), header[header.rfind("<") :] * ("<" in header)
    thought = _thought(reply(thinking), calling, reply(plain).partition(TEXT)[0], openers)
    thought = thought or next((pair for pair in _NAMED_THOUGHTS if pair[0] in source or pair[1] in source), None)

    def without_thought(rendered: str) -> str:
        if thought and (found := rendered.partition(thought[1].strip()))[1] and atoms(found[0]) in empty:
            return found[2].lstrip("\n")
        return rendered

    empty: tuple[list[str], ...] = ([], atoms(thought[0] if thought else ""))
    text_open, _, text_close = without_thought(reply(plain)).partition(TEXT)
    shown = [ONE_CALL, [*ONE_CALL, Call(SECOND, _ARGUMENTS)]]
    one, two = (without_thought(reply(tail(turn(calls=calls), tools=TOOLS))) for calls in shown)
    named = (style for name, style in _NAMED_CALLS.items() if name in source)
    own = _call_format(one, two, cut) or next(named, None)
    text_open = after(text_open, thought[0]) if thought and atoms(text_open) in empty else text_open
    closes = [atom for atom in atoms(cut(text_close))[:1] if markers.is_tag(atom)]
    dialect = Dialect(thought, text_open.strip(), tuple(closes), (own,) if own else (), FIRST in one, header)
    return _with_harmony(dialect) if own and "<|channel|>commentary" in own.name_close else dialect


def _thought(thinking: str, calling: str, lead: str, openers: Sequence[str]) -> tuple[str, str] | None:
    """From a reply with a thought and a text, one with a thought and a call, and what leads to a text alone.

    If the reply begins with the thought itself, one of `openers` came before it, in the prompt or in the header.
    """
    start, found, rest = thinking.partition(THOUGHT)
    close, then, _ = rest.partition(TEXT)
    if not (found and then):
        return None
    close = shorter if (shorter := before(close, lead)).strip() else close
    if THOUGHT in calling:
        close = shared(close, calling.partition(THOUGHT)[2])
    start = start.lstrip() or next((each + start for each in openers if atoms(each) not in ([], atoms(close))), "")
    return (start, close) if start.strip() and close.strip() else None


def _call_format(one: str, two: str, cut: Callable[[str], str]) -> CallFormat | None:
    """From a reply with one call, and one with two. It is None unless it reads the first back."""
    (first_key, first), (second_key, number), (last_key, last) = _ARGUMENTS.items()
    words = FIRST, first_key, first, second_key, number, last_key, last
    if not (found := re.fullmatch("(.*?)".join(("", *map(str, words), "")), one, re.DOTALL)):
        return None
    start, to_key, string_open, string_on, other_open, other_on, _, ending = found.groups()
    if not start.strip() or FIRST in to_key:
        return None
    ending = cut(ending)
    onward = two.partition(last)[2].partition(SECOND)[0] if SECOND in two.partition(last)[2] else None
    if re.search(r'\{\s*"$', to_key) and re.fullmatch(r'":\s*"', string_open):
        name_close, value_close, pairs = to_key[: to_key.rfind("{")], '"}', None
    elif (quote := after(string_open, other_open)).strip() and atoms(string_on) == atoms(quote + other_on):
        name_close, value_close = to_key, quote
        pairs = Pairs("", other_on, (string_open, quote), (other_open, ""))
    else:
        value_close = shared(string_on, ending)
        key_open = after(string_on, value_close)
        name_close = before(to_key, key_open).rstrip()
        pairs = Pairs(key_open, "", (string_open, value_close), (other_open, shared(other_on, value_close)))
    separator = onward and onward == cut(onward) and after(onward, value_close)
    made = CallFormat(start.lstrip("\n"), name_close, separator or None, after(ending, value_close).rstrip(), pairs)
    return made if made.read(one, {FIRST: _PARAMETERS})[0] == ONE_CALL else None


def _with_harmony(dialect: Dialect) -> Dialect:
    """gpt-oss names a tool after the channel, where its template puts it before, and may speak before a call."""
    channels = [f"<|channel|>{name} to=functions." for name in ("commentary", "analysis")]
    own = [
        dataclasses.replace(dialect.calls[0], open=start, name_close=" <|constrain|>json<|message|>")
        for start in channels
    ]
    skipped = "<|channel|>commentary<|message|>", "<|end|><|start|>assistant"
    return dataclasses.replace(dialect, skipped=skipped, calls=(*own, *dialect.calls))
