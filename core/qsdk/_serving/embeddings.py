"""/v1/embeddings"""

import asyncio
import base64
from typing import Any, Literal

from torch import Tensor

from qsdk._llm.embedding import Embedder
from qsdk._serving.errors import ApiError, blaming, stopping, unsupported
from qsdk._serving.fields import Body, Count, texts_or_tokens
from qsdk._serving.jobs import Job
from qsdk._serving.wire import Json

MAX_TEXTS = 2048


class EmbeddingBody(Body):
    ignored = ("user",)
    input: Any
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"


async def embeddings(job: Job, body: EmbeddingBody) -> Json:
    if not isinstance(embedder := job.jobs.model, Embedder):
        way_out = "serve a model of sentence-transformers, which says how in its modules.json"
        raise ApiError(f"this model has no pooling to make embeddings with; {way_out}", "model", "unsupported_model")
    if body.dimensions not in (None, embedder.width):
        raise unsupported("dimensions", f"this model's embeddings have {embedder.width}")
    texts, vectors = await job.jobs.aside(_tokens, embedder, body), dict[int, Tensor]()
    for places in embedder.batches(texts):  # between two of these, other requests get their turn
        if job.jobs.closed:
            raise stopping()
        work = job.jobs.embedding.submit(embedder.embed, [texts[place] for place in places])
        vectors.update(zip(places, await asyncio.wrap_future(work), strict=True))
    data = [
        {"object": "embedding", "index": place, "embedding": _encoded(vectors[place], body.encoding_format)}
        for place in range(len(texts))
    ]
    job.record.read = count = sum(map(len, texts))
    return {"object": "list", "model": job.name, "data": data, "usage": {"prompt_tokens": count, "total_tokens": count}}


def _tokens(embedder: Embedder, body: EmbeddingBody) -> list[list[int]]:
    if "" in (given := texts_or_tokens(body.input, "input", MAX_TEXTS)):
        raise ApiError("a text in input is empty", "input")
    with blaming("input"):
        return list(map(embedder.tokens_of, given))


def _encoded(vector: Tensor, form: str) -> list[float] | str:
    return vector.tolist() if form == "float" else base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
