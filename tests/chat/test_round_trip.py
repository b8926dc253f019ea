"""A turn is rendered with a published template, read back, and offered to the grammar."""

import dataclasses
import functools
import re

import pytest

from chatting import user
from qsdk import StructuredOutputsParams
from qsdk._chat.calls import Call
from qsdk._chat.dialect import CALL_ID, turn
from qsdk._chat.grammar import ReplyGrammar
from qsdk._chat.markers import after
from qsdk._chat.rendering import render
from qsdk._chat.reply import Parts
from qsdk._engine.guide import Vocabulary, json_grammar
from qsdk._errors import InvalidValueError
from templates import published, read, template_of

TEMPLATES = published()
_TYPES = {"a_text": "string", "b_digits": "string", "c_count": "integer", "d_flag": "boolean", "e_list": "array"}
_PROPERTIES = {name: {"type": kind, "description": name} for name, kind in _TYPES.items()}
_PROPERTIES["e_list"]["items"] = {"type": "number"}
_PROPERTIES["f_unit"] = {"type": "string", "enum": ["1", "km"], "description": "unit"}
SCHEMAS = {
    "put": {"type": "object", "properties": _PROPERTIES, "required": ["a_text"]},
    "get-time": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": {"name": n, "description": n, "parameters": s}} for n, s in SCHEMAS.items()]
PUT = Call("put", dict(zip(_PROPERTIES, [' if a < b:\n  say("é}", x)', "007", -3, True, [1.5, 2], "1"], strict=True)))
SHORT, BARE = Call("put", {"a_text": "x"}), Call("get-time", {})
loaded = functools.cache(lambda name: template_of(TEMPLATES[name]))
every_template = pytest.mark.parametrize("name", TEMPLATES)


def written(name, said, tools=()):
    """What may follow the prompt, and the reply as the template itself writes it."""
    template, tokenizer, stops = loaded(name)
    thinks = bool(said.get("reasoning_content") or template.dialect.text_open)  # with channels, it may go straight on
    prompt = template.prompt([user("Why?")], tools, thinks=thinks)
    shown = [user("Why?"), *template._with_places([said])]
    whole = template._render(shown, tools=tools or None, enable_thinking=True).rpartition("Why?")[2]
    asked = tokenizer.decode(prompt.tokens).rpartition("Why?")[2]
    reply = after(whole, asked).lstrip("\n")
    reply = re.split("|".join(re.escape(tokenizer.decode([stop])) for stop in stops), reply)[0]
    return dataclasses.replace(prompt.expected, tools=SCHEMAS if tools else {}), reply


def accepts(name, expected, reply, **rules):
    _, tokenizer, stops = loaded(name)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), stops)
    grammar = ReplyGrammar(vocabulary.named).of(expected, **{"text": None, "strict": {}, "forced": False} | rules)
    guide = vocabulary.guide(StructuredOutputsParams(grammar=grammar))
    try:
        return any(guide.ends_with(token) for token in [*tokenizer.encode(reply, add_special_tokens=False), stops[0]])
    except InvalidValueError:
        return False


def test_trl_has_the_templates_of_every_family():
    assert {"gptoss", "qwen3", "qwen3_coder", "gemma4", "llama3_1", "olmo3_instruct", "phi4"} <= TEMPLATES.keys()


@every_template
def test_a_template_writes_what_it_writes_in_transformers(name):
    def written_by(write, messages, **options):
        try:
            return write(messages, **options)
        except Exception:
            return None

    _, tokenizer, _ = loaded(name)
    result = {"role": "tool", "content": "<é>", "tool_call_id": CALL_ID, "name": "put"}
    history = [user("Why?"), {**turn(calls=[PUT]), "content": None}, result, turn("So."), user("And?")]
    ways = functools.partial(render, tokenizer), functools.partial(tokenizer.apply_chat_template, tokenize=False)
    for messages, tools in (([user("Why?")], None), (history[:1] + history[3:], TOOLS), (history, TOOLS)):
        ours, theirs = (written_by(way, messages, tools=tools, add_generation_prompt=True) for way in ways)
        assert ours == theirs


@every_template
@pytest.mark.parametrize("size", [1, 1000])
def test_a_text_and_a_thought_come_back(name, size):
    for thought in ("", "Let me see.\nYes."):
        expected, reply = written(name, turn("Paris, I <think", thought))
        if thought not in reply:  # the template keeps no thoughts
            start, close = expected.dialect.thought or ("", "")
            thought = thought if close and not expected.after_thought else ""
            reply = start * bool(thought and not expected.in_thought) + thought + close * bool(thought) + reply
            expected = dataclasses.replace(expected, in_thought=expected.in_thought and bool(thought))
        parts = read(expected, reply, size)
        assert (parts.thought, parts.text.strip(), parts.calls) == (thought, "Paris, I <think", [])


@every_template
def test_calls_come_back_and_the_grammar_takes_them(name):
    template = loaded(name)[0]
    if not template._shown["tools"]:
        with pytest.raises(InvalidValueError, match="no place for tools"):
            template.prompt([user("Why?")], TOOLS)
        return
    several = [[SHORT, BARE, PUT]] if template.dialect.calls[0].separator else []
    for calls in ([PUT], [BARE], *several):
        expected, reply = written(name, turn(calls=calls), TOOLS)
        assert read(expected, reply) == read(expected, reply, 1000) == Parts(calls=calls)
    expected, reply = written(name, turn(calls=[SHORT, BARE] if several else [SHORT]), TOOLS)
    reply = reply[reply.index(expected.formats[-1].open) :].rstrip()
    strict = dict.fromkeys(SCHEMAS, True)
    assert accepts(name, expected, reply, strict=strict)
    assert not accepts(name, expected, reply.replace("a_text", "other"), strict=strict)
    assert not accepts(name, expected, reply, strict={"get-time": True})


@every_template
def test_a_structure_follows_the_thought(name):
    expected, _ = written(name, turn("ok", "hm"))
    start, close = expected.dialect.thought or ("", "")
    thought = "hm" if close and not expected.after_thought else ""
    opening = (start * (not expected.in_thought) + thought + close if thought else "") + expected.dialect.text_open
    rule = json_grammar({"type": "array"})
    assert accepts(name, expected, opening + "[1]", text=rule) and not accepts(name, expected, opening + "1", text=rule)
    assert read(dataclasses.replace(expected, structured=True), opening + "[1]") == Parts(thought, "[1]")
