import json

import pytest
import torch

from chatting import chat_tokenizer, user
from served import served, tiny_service

PATH = "/v1/completions"


def complete(server, prompt="the user", **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def test_each_prompt_of_a_list_is_continued_as_text_or_as_tokens(server):
    texts, words = ["the user", "one another"], server.model.tokenizer
    reply = complete(server, texts, n=2)
    own = [
        server.model.model.generate(torch.tensor([words.encode(text)]), max_new_tokens=16)[0, -16:] for text in texts
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == [
        (n, words.decode(own[n // 2])) for n in range(4)
    ]
    assert complete(server, words(texts).input_ids, n=2).choices == reply.choices
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, words(texts).input_ids)), 64)


@torch.no_grad()
@pytest.mark.parametrize("count", [0, 3])
def test_an_echoed_prompt_has_the_models_log_probabilities(server, count):
    asked = {"prompt": "the ñ user", "echo": True, "logprobs": 2, "max_tokens": count}
    reply = json.loads(server.post(asked, PATH)[1])
    (choice,), words = reply["choices"], server.model.tokenizer
    scored, ids = (
        choice["logprobs"],
        torch.tensor(
            [*words.encode("the ñ user"), *map(words.convert_tokens_to_ids, choice["text"][10:].replace(" ", "Ġ"))]
        ),
    )
    own = server.model.model(ids[None]).logits[0, :-1].log_softmax(-1)
    assert scored["token_logprobs"][0] is scored["top_logprobs"][0] is None
    assert scored["token_logprobs"][1:] == pytest.approx(own.gather(1, ids[1:, None]).flatten().tolist(), abs=1e-4)
    assert [max(top.values()) for top in scored["top_logprobs"][1:]] == pytest.approx(own.amax(1).tolist(), abs=1e-4)
    assert "bytes:\\xc3" in scored["tokens"] and reply["usage"]["completion_tokens"] == count
    assert all(
        choice["text"].startswith(t, at)
        for t, at in zip(scored["tokens"], scored["text_offset"], strict=True)
        if ":" not in t
    )
    events = server.post(asked | {"stream": True}, PATH)[1].split("data: ")[1:-1]
    streamed = [json.loads(event)["choices"][0] for event in events]
    assert "".join(each["text"] for each in streamed) == choice["text"]
    assert [value for each in streamed for value in each["logprobs"]["token_logprobs"]] == scored["token_logprobs"]


def test_a_base_model_continues_texts_and_refuses_a_chat():
    (tokenizer := chat_tokenizer()).chat_template = None
    with served(tiny_service(tokenizer)) as server:
        assert len(complete(server).choices[0].text) == 16
        assert "no chat template" in server.refusal({"messages": [user("hi")]})["message"]


@pytest.mark.parametrize("prompt", ["", [], [[]], [999], [1, "a"], [True], ["a"] * 257])
def test_a_bad_prompt_is_named(server, prompt):
    assert server.refusal({"prompt": prompt}, PATH)["param"] == "prompt"


def test_texts_and_conversations_are_tokenized_as_they_would_be_for_an_answer(server):
    def ask(path, **body):
        return json.loads(server.post(body, path)[1])

    counted = ask("/tokenize", prompt="naïve user")
    assert counted == {
        "tokens": (own := server.model.tokenizer.encode("naïve user")),
        "count": len(own),
        "max_model_len": 100_000,
    }
    assert ask("/detokenize", tokens=own) == {"prompt": "naïve user"}
    assert ask("/tokenize", messages=[user("hi")])["count"] == server.ask().usage.prompt_tokens
