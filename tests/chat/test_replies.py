"""What models really say, which is not always what their templates write."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatting import user
from qsdk._chat.calls import Call
from qsdk._chat.reply import Parts
from templates import published, read, template_of

TEMPLATES = published()
SCHEMA = {"type": "object", "properties": {"a": {"type": ["string", "null"]}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "put", "description": "", "parameters": SCHEMA}}]
PUT, HERMES = Call("put", {"n": 1}), '<tool_call>\n{"name": "put", "arguments": {"n": 1}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
HARMONY = '<|channel|>commentary to=functions.put <|constrain|>json<|message|>{"n":1}'
pytestmark = pytest.mark.skipif(not TEMPLATES, reason="trl is not installed")


def expecting(name, tools=TOOLS, **options):
    expected = template_of(TEMPLATES[name])[0].prompt([user("hi")], tools, **options).expected
    return dataclasses.replace(expected, tools={"put": SCHEMA} if tools else {})


@pytest.mark.parametrize(
    ("name", "reply", "parts"),
    [
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Paris", Parts("hm", "Paris")),
        ("gptoss", ANALYSIS + HARMONY, Parts("hm", "", [PUT])),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY}",
         Parts("", "Wait.", [PUT])),
        ("qwen3", f"<think>\nhm <tool_call>\n</think>\n\nok\n{HERMES}", Parts("hm <tool_call>", "ok", [PUT])),
        ("qwen3", "a <think> is a tag, as is </think>\n", Parts("", "a <think> is a tag, as is </think>\n")),
        ("qwen3", "<think>cut sh", Parts("cut sh")),
        ("qwen2_5", '<tool_call>{"arguments":"{\\"n\\":1}","name":"put"}', Parts(calls=[PUT])),
        ("qwen2_5", f"{HERMES}\nand\n{HERMES}", Parts("", "and", [PUT, PUT])),
        ("qwen2_5", f"{HERMES}\n{HERMES[:30]}", Parts("", HERMES[:30], [PUT])),
        ("qwen2_5", f"Use <tool_call> so: {HERMES}", Parts("", "Use <tool_call> so:", [PUT])),
        ("llama3_1", ' {"type": "function", "name": "put", "parameters": {"n": 1}}', Parts(calls=[PUT])),
        ("llama3_1", '{"name": "put", "parameters": {"n": 1}}; {"name": "put", "parameters": {"n": 1}}',
         Parts(calls=[PUT, PUT])),
        ("qwen3_coder",
         "<tool_call><function=put><parameter=a>5</parameter><parameter=n>5</parameter></function></tool_call>",
         Parts(calls=[Call("put", {"a": "5", "n": 5})])),
        ("qwen3_coder", "<tool_call><function=put><parameter=a>\nNone\n</parameter></function></tool_call>",
         Parts(calls=[Call("put", {"a": None})])),
        ("gemma4", '<|tool_call>call:put{x:{y:[<|"|>a"\\<|"|>,false]}}<tool_call|>',
         Parts(calls=[Call("put", {"x": {"y": ['a"\\', False]}})])),
    ],
)  # fmt: skip
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_reply_is_parted(name, reply, parts, size):
    assert read(expecting(name), reply, size) == parts


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen2_5", "So:\n" + HERMES.replace("}}", "}")),
        ("qwen2_5", HERMES.replace("put", "unknown")),
        ("qwen2_5", HERMES.replace("1", "1e999")),
        ("qwen2_5", HERMES.replace("1", '"\\ud800"')),
        ("qwen2_5", HERMES.replace("1", "[" * 5000)),
        ("qwen2_5", "A <tool_call> tag opens a call. "),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("qwen3_coder", "<tool_call>\n<function=put>\n<parameter=a>\ncut"),
        ("olmo3_instruct", "<function_calls>put(n=__import__('os'))</function_calls>"),
    ],
)
def test_what_does_not_parse_comes_back_as_text(name, reply):
    assert read(expecting(name), reply) == Parts(text=reply)


def test_with_no_tools_a_call_is_text():
    assert read(expecting("qwen3", ()), f"Write {HERMES} so.") == Parts(text=f"Write {HERMES} so.")


def test_a_thought_that_the_prompt_opened_or_closed_is_known():
    assert read(expecting("deepseek_r1_distill", ()), "hm</think>Paris") == Parts("hm", "Paris")
    for name in ("qwen3", "deepseek_r1_distill", "qwen3_thinking_2507"):
        assert read(expecting(name, (), thinks=False), "\n\nParis") == Parts(text="Paris")


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "olmo3_think"])
def test_a_model_may_think_unless_it_is_told_not_to(name):
    assert not expecting(name, ()).after_thought and expecting(name, (), thinks=False).after_thought


def test_a_role_that_the_model_must_write_itself_is_dropped_only_at_the_start():
    template = template_of("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")[0]
    assert read(template.prompt([user("hi")]).expected, "assistant: an assistant: me") == Parts(text="an assistant: me")


@pytest.mark.parametrize(
    ("thought", "call", "reply"),
    [
        ("((%s))", "@@run %s with %s@@", '((hm))ok@@run put with {"n": 1}@@'),
        (
            "<mull>%s</mull>",
            '<<do>>{"tool": "%s", "input": %s}<</do>>',
            '<mull>hm</mull>ok<<do>>{"input":{"n":1},"tool":"put"}<</do>>',
        ),
    ],
)
def test_markers_that_no_model_has_are_learned_too(thought, call, reply):
    thinks = "{% if m.thinking %}" + thought % "{{ m.thinking }}" + "{% endif %}"
    calls = (
        "{% for c in m.tool_calls %}" + call % ("{{ c.function.name }}", "{{ c.function.arguments }}") + "{% endfor %}"
    )
    turns = "{% for m in messages %}<|{{ m.role }}|>" + thinks + "{{ m.content }}" + calls + "</s>{% endfor %}"
    template = template_of("{{ tools }}" + turns + "{% if add_generation_prompt %}<|assistant|>{% endif %}")[0]
    expected = dataclasses.replace(template.prompt([user("hi")], TOOLS).expected, tools={"put": SCHEMA})
    assert read(expected, reply) == Parts("hm", "ok", [PUT])


def test_only_the_first_call_is_kept_if_one_was_asked_for():
    assert read(dataclasses.replace(expecting("qwen3"), one_call=True), HERMES * 2) == Parts(calls=[PUT])


PIECES = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    HERMES,
    "<",
    "</th",
    "\n",
    " ",
    "a",
    "{",
    ANALYSIS,
    HARMONY,
]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "gptoss", "llama3_1"])
def test_a_reply_reads_the_same_in_pieces_of_any_size_and_loses_no_word(name):
    expected = expecting(name)

    @settings(max_examples=200, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from([*PIECES, "Z"]), max_size=8).map("".join), st.integers(1, 9))
    def check(reply, size):
        assert (parts := read(expected, reply, size)) == read(expected, reply, 10_000)
        assert (parts.thought + parts.text).count("Z") == reply.count("Z")

    check()
