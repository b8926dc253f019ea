"""Structured output in `qsdk.LLM`. The model has random weights, and likes only letters."""

import json
import re

import pytest
import torch

import qsdk
from chatting import chat_model, chat_tokenizer
from families import exact_llm
from qsdk import SamplingParams, StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 5, "maximum": 99}, "s": {"type": "string", "maxLength": 3}},
    "required": ["n", "s"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def llm(request):
    torch.manual_seed(0)
    return exact_llm(chat_model(tokenizer := chat_tokenizer(request.param)), tokenizer=tokenizer)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {}, {"top_k": 9}, {"top_p": 0.9, "min_p": 0.01}])
def test_structures_are_kept_in_one_batch_with_a_free_request(llm, sampling):
    kinds = None, StructuredOutputsParams(json=SCHEMA), {"regex": r" \d{2}é"}, {"choice": ["yes", "yes sir"]}
    params = [SamplingParams(max_tokens=60, n=3, seed=1, structured_outputs=kind, **sampling) for kind in kinds]
    free, *bound = (result.outputs for result in llm.generate(["the end"] * 4, params))
    assert free == llm.generate("the end", params[0])[0].outputs
    for record, digits, choice in zip(*bound, strict=True):
        pytest.importorskip("jsonschema").validate(json.loads(record.text), SCHEMA)
        assert re.fullmatch(r" \d{2}é", digits.text) and choice.text in ("yes", "yes sir")
        assert record.finish_reason == digits.finish_reason == choice.finish_reason == "stop"


def test_a_grammar_is_taken_in_lark_and_in_gbnf(llm):
    params = [
        SamplingParams(structured_outputs={"grammar": text}) for text in ('start: "a" /[0-9]/', 'root ::= "a" [0-9]')
    ]
    assert all(re.fullmatch(r"a\d", result.outputs[0].text) for result in llm.generate(["the"] * 2, params))


def test_a_long_chain_of_references_does_not_overflow_the_stack_and_a_longer_one_is_refused(llm):
    def chained(count):
        links = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(count)} | {f"{count}": {"type": "null"}}
        return SamplingParams(structured_outputs={"json": {"$ref": "#/$defs/0", "$defs": links}})

    assert llm.generate("the", chained(4000))[0].outputs[0].text == "null"
    with pytest.raises(qsdk.QsdkError, match="8,192 keys"):
        llm.generate("the", chained(5000))


def test_a_structure_that_cannot_be_enforced_fails_alone(llm):
    params = [SamplingParams(structured_outputs=kind) for kind in ({"json": {"type": "nothing"}}, {"choice": ["a"]})]
    with pytest.warns(UserWarning, match="cannot be enforced.*nothing"):
        assert [result.outputs[0].text for result in llm.generate(["the"] * 2, params)] == ["", "a"]


@pytest.mark.parametrize(
    "given", [{}, {"regex": "a", "choice": ["a"]}, {"choice": "ab"}, {"json": "{"}, {"schema": {}}, "a"]
)
def test_a_structure_that_makes_no_sense_is_refused_at_once(given):
    with pytest.raises(qsdk.QsdkError):
        SamplingParams(structured_outputs=given)
