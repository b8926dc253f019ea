"""A small model that can be talked to."""

import pytest
import torch

import qsdk
from support import tiny_llama

TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END, START = 0, 1
_TEXT = "the user and the assistant talk, and it's 12345 words that they say to one another; naïve 你好"


def chat_tokenizer(kind="bytes"):
    """BPE over bytes, as GPT-2 has, or over pieces, as SentencePiece."""
    transformers, t = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    special, alphabet = ["<|im_end|>", "<|im_start|>"], []
    if kind == "bytes":
        words, alphabet = t.Tokenizer(t.models.BPE()), t.pre_tokenizers.ByteLevel.alphabet()
        words.pre_tokenizer, words.decoder = t.pre_tokenizers.ByteLevel(False), t.decoders.ByteLevel()
        words.train_from_iterator([_TEXT], t.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet))
        made = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=special[0])
    else:
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("e", "n"), ("en", "d")]
        pieces = [*special, "<unk>", *(f"<0x{n:02X}>" for n in range(256)), *"▁thend", *map("".join, merges)]
        names = {"eos_token": special[0], "bos_token": special[1], "add_bos_token": True}
        made = transformers.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, merges, **names)
    made.chat_template = TEMPLATE
    return made


def chat_model(tokenizer, scheme="int8", **changes):
    """It says only lower-case letters and spaces, and never ends."""
    sizes = {"vocab_size": 352, "max_position_embeddings": 2048, "initializer_range": 0.2, "eos_token_id": END}
    model = tiny_llama(**sizes | changes)
    spoken = torch.tensor(
        [tokenizer.decode([n]) in list("abcdefghijklmnopqrstuvwxyz ") for n in range(len(model.lm_head.weight))]
    )
    model.lm_head.weight.data[~spoken] = 0
    return qsdk.quantize_model(model, scheme) if scheme else model


def save_chat_model(folder, kind="bytes", **options):
    (tokenizer := chat_tokenizer(kind)).save_pretrained(folder)
    (model := chat_model(tokenizer, **options)).save_pretrained(folder)
    return model, tokenizer


def greedy_answer(model, tokenizer, messages, count):
    """By transformers alone, from an empty cache."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def user(text):
    return {"role": "user", "content": text}


def recite(monkeypatch, tokenizer, text, end=END):
    """Makes every model say this, whatever its logits. Gives a list, to which the prompts are added."""
    tokens, prompts = [*tokenizer.encode(text, add_special_tokens=False), end], []

    def advance(requests, logits):
        for request in requests:
            prompts.extend([] if request.written else [tokenizer.decode(request.tokens)])
            request.append(tokens[request.written])
        return []

    monkeypatch.setattr("qsdk._engine.sampler.advance", advance)
    return prompts
