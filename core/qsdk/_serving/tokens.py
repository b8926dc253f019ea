"""/tokenize and /detokenize, as vLLM has them."""

from typing import Annotated

from pydantic import Field

from qsdk._chat.encoding import check_length
from qsdk._serving.chat import Variables
from qsdk._serving.conversation import Conversation, Messages, Tools, functions_of
from qsdk._serving.errors import ApiError, blaming
from qsdk._serving.fields import Body, Token
from qsdk._serving.jobs import Job
from qsdk._serving.wire import Json

_COUNTED = 2**17  # tokens, or the context if that is more. A client may well ask about a text that is too long.


class TokenizeBody(Body):
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: Variables = {}
    add_special_tokens: bool = True  # to a prompt


class DetokenizeBody(Body):
    tokens: Annotated[list[Token], Field(fail_fast=True)]


async def tokenize(job: Job, body: TokenizeBody) -> Json:
    tokens = await job.jobs.aside(_tokens, job, body)
    return {"count": len(tokens), "max_model_len": job.jobs.model.context, "tokens": tokens}


def _tokens(job: Job, body: TokenizeBody) -> list[int]:
    tokenizer, most = job.jobs.model.tokenizer, max(_COUNTED, job.jobs.model.context)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("give either prompt or messages", "prompt", "missing_required_parameter")
    if body.messages:
        conversation = Conversation(
            body.messages, functions_of(body.tools, nested=True), variables=body.chat_template_kwargs
        )
        return conversation.prompt(job.service, most).tokens
    with blaming("prompt"):
        check_length(tokenizer, body.prompt or "", most)
    return tokenizer(body.prompt, add_special_tokens=body.add_special_tokens, verbose=False).input_ids


async def detokenize(job: Job, body: DetokenizeBody) -> Json:
    tokenizer = job.jobs.model.tokenizer
    if (largest := max(body.tokens, default=0)) >= len(tokenizer):
        raise ApiError(f"tokens has {largest}, outside the vocabulary of {len(tokenizer)}", "tokens")
    return {"prompt": await job.jobs.aside(lambda: tokenizer.decode(body.tokens, clean_up_tokenization_spaces=False))}
