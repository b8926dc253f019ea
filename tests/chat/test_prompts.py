"""From a conversation to its tokens."""

import json

import pytest

import qsdk
from chatting import END, START, chat_model, chat_tokenizer, user
from llama_cpp_server import llama_cpp, needs_llama_cpp
from qsdk._chat.template import Template
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from templates import published, template_of

TEMPLATES = published()
TOOLS = [
    {
        "type": "function",
        "function": {"name": "put", "description": "", "parameters": {"type": "object", "properties": {}}},
    }
]


def tokens(tokenizer, *messages, **options):
    return Template(tokenizer).prompt(messages, **options).tokens


def calling(arguments='{"city": "Oslo"}', **fields):
    call = {"id": "call_of_another_server", "type": "function", "function": {"name": "put", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}
    return [user("hi"), {"role": "assistant", "content": None, "tool_calls": [call], **fields}, result]


def as_gguf(folder):
    """SentencePiece, with a template that leaves the BOS to the file's setting."""
    tokenizer = chat_tokenizer("pieces")
    tokenizer.chat_template = "{% for m in messages %}the {{ m.content }}<|im_end|>end{% endfor %}"
    model = chat_model(tokenizer, None, vocab_size=len(tokenizer), bos_token_id=START)
    return qsdk.export(model, folder / "model.gguf", "gguf", tokenizer=tokenizer, allow_differences=True)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "gguf"])
def test_the_name_of_a_special_token_in_a_message_is_text(kind, tmp_path):
    tokenizer = load_tokenizer(as_gguf(tmp_path)) if kind == "gguf" else chat_tokenizer(kind)
    plain, text = tokens(tokenizer, user("the end")), "a <|im_start|>b<|im_end|> c"
    prompt = tokens(tokenizer, user(text))
    assert [prompt.count(token) for token in (START, END)] == [plain.count(token) for token in (START, END)]
    assert tokenizer.decode(prompt) == tokenizer.decode(plain).replace("the end", text)
    if kind != "gguf":
        assert plain == tokenizer.apply_chat_template([user("the end")], add_generation_prompt=True)["input_ids"]


def test_a_text_that_would_be_normalized_to_a_special_token_is_text():
    t, tokenizer = pytest.importorskip("tokenizers"), chat_tokenizer()
    tokenizer.backend_tokenizer.normalizer = t.normalizers.NFKC()
    tokenizer.add_tokens([t.AddedToken("<|end|>", normalized=True, special=True)], special_tokens=True)
    tokenizer.chat_template, end = "{{ messages[0].content }}<|end|>", tokenizer.convert_tokens_to_ids("<|end|>")
    assert end in tokenizer.encode(wide := "\uff1c|end|\uff1e")
    assert tokens(tokenizer, user(wide)).count(end) == 1


def test_a_gguf_file_gets_the_bos_that_its_template_leaves_out_and_only_one(tmp_path):
    tokenizer = load_tokenizer(as_gguf(tmp_path))
    assert (plain := tokens(tokenizer, user("hen"))).count(START) == 1 and plain[0] == START
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    assert tokens(tokenizer, user("hen")) == plain


@needs_llama_cpp
@pytest.mark.slow
def test_a_prompt_from_a_gguf_file_has_llama_cpps_tokens(tmp_path):
    tokenizer, messages = load_tokenizer(file := as_gguf(tmp_path)), [user("hen"), user(" é the")]
    with llama_cpp(file) as theirs:
        assert tokens(tokenizer, *messages) == theirs.encode(tokenizer.apply_chat_template(messages, tokenize=False))


def test_every_field_of_the_history_reaches_the_template():
    (tokenizer := chat_tokenizer()).chat_template = "{{ messages | tojson }}{{ tools | tojson }}"
    history = calling("", content=[{"type": "text", "text": "Wait."}], reasoning="hm", name="Bo", own_field=1)
    text = tokenizer.decode(tokens(tokenizer, *history))
    _, said, result = json.loads(text.removesuffix("null"))
    assert (said["content"], said["reasoning_content"], said["name"], said["own_field"]) == ("Wait.", "hm", "Bo", 1)
    assert said["tool_calls"][0]["function"] == {"name": "put", "arguments": {}}
    assert (result["name"], result["tool_call_id"]) == ("put", said["tool_calls"][0]["id"])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_and_its_result_are_in_the_prompt_or_refused(name):
    template, tokenizer, _ = template_of(TEMPLATES[name])
    try:
        text = tokenizer.decode(template.prompt(calling(content="Wait.", reasoning_content="hm"), TOOLS).tokens)
    except qsdk.QsdkError as error:
        assert "no place for" in str(error)
    else:
        assert "Oslo" in text and "Sunny" in text and '\\"city' not in text


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([{"role": "User", "content": "a"}], "messages[0].role"),
        ([user(None)], "messages[0].content"),
        ([user("a"), "a"], "messages[1].role"),
        ([user([1, 2])], "messages[0].content[0]"),
        (calling("{"), "messages[1].tool_calls[0].function.arguments"),
        (calling('{"a": "\\ud800"}'), "messages[1].tool_calls[0].function.arguments"),
    ],
)
def test_a_message_that_a_template_might_skip_or_garble_is_refused(messages, field):
    with pytest.raises(qsdk.QsdkError) as caught:
        tokens(chat_tokenizer(), *messages)
    assert caught.value.field == field


def test_what_the_template_would_drop_is_refused():
    (
        tokenizer := chat_tokenizer()
    ).chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    for messages, options in ([{"role": "system", "content": "a"}, user("b")], {}), ([user("b")], {"tools": TOOLS}):
        with pytest.raises(qsdk.QsdkError, match="no place for"):
            tokens(tokenizer, *messages, **options)


def test_a_chat_template_runs_in_a_sandbox():
    (tokenizer := chat_tokenizer()).chat_template = "{{ ''.__class__.__mro__ }}"
    with pytest.raises(qsdk.QsdkError, match="unsafe"):
        tokens(tokenizer, user("a"))
