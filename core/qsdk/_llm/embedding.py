"""An embedding model, for the server."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._chat.encoding import check_length
from qsdk._checkpoints.pooling import Pooling
from qsdk._compat.transformers import context_length
from qsdk._errors import ContextLengthError, InvalidValueError
from qsdk._integrations.transformers.tokenizer import check_known
from qsdk._llm.loaded import describe_weights

_BATCH = 1024  # tokens in a pass, padding included
_OTHER_TOKENS = "send texts, which LangChain does with check_embedding_ctx_length=False"


class Embedder:
    def __init__(self, model: Any, tokenizer: Any, pooling: Pooling, context: int | None) -> None:
        self.model, self.tokenizer, self._pooling = model, tokenizer, pooling
        self._encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        most = min(context_length(model.config), tokenizer.model_max_length if not context else 2**31)
        if (context or 0) > most:
            raise InvalidValueError(f"a context of {context} is more than the {most} tokens that the model holds")
        self.context = context or pooling.length or most
        self.width = len(self.embed([self.tokens_of("a")])[0])
        self.description = f"{describe_weights(model)} | context: {self.context:,} tokens | embeddings of {self.width}"

    def tokens_of(self, given: str | list[int]) -> list[int]:
        if isinstance(given, str):
            text = self._pooling.prompt + given
            check_length(self.tokenizer, text, self.context)
            tokens = self.tokenizer(text.lower() if self._pooling.lower_case else text, verbose=False).input_ids
        else:
            tokens = self._own(given)
        if len(tokens) > self.context:
            raise ContextLengthError(f"a text has {len(tokens)} tokens, but the model holds only {self.context}")
        check_known(self.model, max(tokens, default=0))
        return tokens

    def _own(self, tokens: list[int]) -> list[int]:
        """Some clients send the tokens of OpenAI's tokenizer. Those lack what this one puts around every text."""
        if not set(self.tokenizer("").input_ids) <= {*tokens[:2], *tokens[-2:]}:
            raise InvalidValueError(f"these token ids are not from this model's tokenizer; {_OTHER_TOKENS}")
        return tokens

    def batches(self, texts: Sequence[list[int]]) -> Iterator[list[int]]:
        """Their places, with like lengths together."""
        left = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
        while left:
            count = max(1, _BATCH // len(texts[left[0]]))
            yield left[:count]
            del left[:count]

    @torch.inference_mode()
    def embed(self, texts: Sequence[list[int]]) -> list[Tensor]:
        longest, padding = max(map(len, texts)), self.tokenizer.pad_token_id or 0
        ids = torch.tensor([text + [padding] * (longest - len(text)) for text in texts], device=self.model.device)
        mask = torch.arange(longest, device=ids.device) < ids.new_tensor([[len(text)] for text in texts])
        states = self._encoder(input_ids=ids, attention_mask=mask.long())[0].float().cpu()
        if not states[mask.cpu()].isfinite().all():
            raise FloatingPointError("the model's states are NaN or infinite; float16 may overflow, so try bfloat16")
        return [self._pooling(own[: len(text)]) for own, text in zip(states, texts, strict=True)]
