"""Thoughts, tools and structures, with published templates. A model with random weights obeys only the grammar."""

import enum
import json
import re

import pytest

from chatting import recite, user
from served import openai, said, served, tiny_service
from templates import published, template_of

jsonschema, pydantic = pytest.importorskip("jsonschema"), pytest.importorskip("pydantic")
TEMPLATES = published()
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]


class Unit(enum.Enum):
    KM = "km"
    MILES = "miles"


class Trip(pydantic.BaseModel):
    """A journey."""

    unit: Unit
    days: int = pydantic.Field(ge=1, le=9)
    code: str = pydantic.Field(pattern="^[A-Z]{3}$")
    back: bool | None


def with_template(name):
    _, tokenizer, stops = template_of(TEMPLATES[name])
    return served(tiny_service(tokenizer, stops))


@pytest.fixture(scope="module")
def qwen():
    with with_template("qwen3") as server:
        yield server


@pytest.fixture
def says(qwen, monkeypatch):
    return lambda text: recite(monkeypatch, qwen.model.tokenizer, text)


def both_ways(server, **options):
    """The whole reply's message, which the client must also make of the stream."""
    options = {"model": "tiny", "messages": [user("hi")], "max_tokens": 400} | options
    (whole,), state = (
        server.client.chat.completions.create(**options).choices,
        openai.lib.streaming.chat.ChatCompletionStreamState(),
    )
    for chunk in server.client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)

    def parts(choice):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
        return (
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            calls,
            choice.finish_reason,
        )

    assert parts(state.current_completion_snapshot.choices[0]) == parts(whole)
    return parts(whole)


def test_a_thought_and_calls_come_in_their_own_fields(qwen, says):
    says(f"<think>\nhm\n</think>\n\nok\n{CALL}\n{CALL}")
    assert both_ways(qwen, tools=TOOLS) == ("hm", "ok", [("add", {"a": 1})] * 2, "tool_calls")
    assert both_ways(qwen, tools=TOOLS, parallel_tool_calls=False)[2:] == ([("add", {"a": 1})], "tool_calls")
    assert both_ways(qwen, tools=TOOLS, tool_choice="none") == ("hm", f"ok\n{CALL}\n{CALL}", [], "stop")
    assert both_ways(qwen, stop="\n") == ("hm", "ok", [], "stop")
    length = qwen.ask(max_tokens=400).usage.completion_tokens
    _, text, calls, ending = both_ways(qwen, tools=TOOLS, max_tokens=length - 9)
    assert (len(calls), ending) == (1, "length") and text.startswith("ok\n<tool_call>")


def test_no_effort_turns_thinking_off(qwen, says):
    prompts = says("Paris")
    assert [said(qwen.ask(reasoning_effort=effort, stop="\n")) for effort in ("none", "low")] == ["Paris"] * 2
    assert [prompt.endswith("</think>\n\n") for prompt in prompts] == [True, False]


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "gemma4", "olmo3_instruct", "mistral_medium_3_5"]
)
def test_a_forced_call_and_a_schema_are_valid_whatever_the_model_says(name):
    tools = [*TOOLS, openai.pydantic_function_tool(Trip)]
    choices = {"type": "function", "function": {"name": "Trip"}}, "required"
    with with_template(name) as server:
        for seed, choice in enumerate(choices):
            how = {"temperature": 2, "seed": seed, "reasoning_effort": "none", "parallel_tool_calls": False}
            _, text, ((called, arguments),), ending = both_ways(server, tools=tools[seed:], tool_choice=choice, **how)
            assert (text, called, ending) == ("", "Trip", "tool_calls")
            jsonschema.validate(arguments, Trip.model_json_schema())
        reply = server.client.chat.completions.parse(
            model="tiny", messages=[user("hi")], response_format=Trip, reasoning_effort="none"
        )
        assert isinstance(reply.choices[0].message.parsed, Trip)


def test_a_strict_tool_leaves_the_model_free_until_it_calls(qwen):
    tools, opening = [openai.pydantic_function_tool(Trip)], qwen.model.tokenizer.convert_tokens_to_ids("<tool_call>")
    assert re.fullmatch("[a-z ]{16}", said(qwen.ask(tools=tools)))
    _, _, ((_, arguments),), _ = both_ways(qwen, tools=tools, logit_bias={opening: 100}, parallel_tool_calls=False)
    Trip.model_validate(arguments)


def test_each_kind_of_structure_is_kept(server):
    def kept(**structure):
        return said(server.ask(extra_body={"structured_outputs": structure}, max_tokens=99))

    assert kept(choice=["oui", "não"]) in ("oui", "não") and re.fullmatch(r"\d{3}/[a-c]", kept(regex=r"\d{3}/[a-c]"))
    assert kept(json={"const": [1]}) == "[1]"
    closing = server.model.tokenizer.convert_tokens_to_ids("}")
    assert said(server.ask(response_format={"type": "json_object"}, logit_bias={closing: 100})) == "{}"


def test_a_keyword_that_cannot_be_enforced_is_refused(server):
    schema = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.ask(response_format={"type": "json_schema", "json_schema": schema})


def test_responses_have_thoughts_texts_and_calls_and_take_them_back(qwen, says):
    prompts, asked = says(f"<think>hm</think>ok{CALL}"), {"model": "tiny", "tools": [{"type": "function", **ADD}]}
    whole = qwen.client.responses.create(input="hi", instructions="Be brief.", **asked)
    with qwen.client.responses.stream(input="hi", **asked) as stream:
        assert all(event.sequence_number == number for number, event in enumerate(stream))
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.arguments) == ("hm", "ok", '{"a": 1}')
        assert response.status == "completed" and response.usage.output_tokens_details.reasoning_tokens
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    qwen.client.responses.create(input=[user("hi"), *whole.output, result], **asked)
    assert "Be brief." in prompts[0] and re.search(r'hm\s*</think>\s*ok\s*<tool_call>.*"a": 1.*Sunny', prompts[2], re.S)


def test_a_response_is_the_chats_answer_and_is_not_stored(server):
    create = server.client.responses.create
    response = create(
        model="tiny", input=[user([{"type": "input_text", "text": "hi"}])], max_output_tokens=16, top_logprobs=1
    )
    assert (response.output_text, response.status) == (said(server.ask()), "incomplete")
    assert len(response.output[0].content[0].logprobs) == 16
    assert isinstance(server.client.responses.parse(model="tiny", input="hi", text_format=Trip).output_parsed, Trip)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(model="tiny", input="hi", previous_response_id=response.id)


def langchain(server, **options):
    chat, direct = pytest.importorskip("langchain_openai").ChatOpenAI, openai.DefaultHttpxClient(trust_env=False)
    return chat(model="tiny", base_url=server.url, api_key="none", http_client=direct, max_retries=0, **options)


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain_gets_structured_output(server, method):
    closing = {server.model.tokenizer.convert_tokens_to_ids("}"): 100}
    shape = None if method == "json_mode" else Trip
    reply = langchain(server, logit_bias=closing).with_structured_output(shape, method=method).invoke("hi")
    assert isinstance(reply, shape or dict)


@pytest.mark.parametrize("responses", [False, True])
def test_langchains_tool_loop_brings_the_result_to_the_model(qwen, says, responses):
    @pytest.importorskip("langchain_core.tools").tool
    def add(a: int) -> int:
        """Adds."""
        return a + 4000

    model, messages = langchain(qwen, use_responses_api=responses).bind_tools([add]), [user("hi")]
    says(f"Wait.{CALL}")
    messages += [asked := model.invoke(messages), add.invoke(asked.tool_calls[0])]
    prompts = says("Done")
    assert "".join(chunk.text for chunk in model.stream(messages)) == "Done"
    assert re.search("Wait.*add.*4001", prompts[0], re.S)
