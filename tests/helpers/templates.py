"""Published chat templates, from trl's package and from any folder in QSDK_TEST_TEMPLATES."""

import importlib.util
import os
import re
from pathlib import Path

from chatting import chat_tokenizer
from qsdk._chat.reply import Parts, ReplyReader
from qsdk._chat.template import Template

ENDS = (
    "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|tool_response>",
    "<|end_of_text|>", "<|return|>", "<|call|>", "<\uff5cend▁of▁sentence\uff5c>",
)  # fmt: skip


# The families that qsdk reads from GGUF, by the starts of their templates' names.
FAMILIES = re.compile(
    r"(.*-)?(llama-?3|mistral|ministral|devstral|granite|smollm|olmo|qwen-?(2|3(?!-asr))|qwq|gemma|gpt-?oss|phi|hermes|"
    r"deepseek.r1.distill)", re.IGNORECASE
)  # fmt: skip


def published():
    trl = importlib.util.find_spec("trl")
    folders = [Path(trl.origin).with_name("chat_templates")] if trl else []
    folders += map(Path, filter(None, os.environ.get("QSDK_TEST_TEMPLATES", "").split(os.pathsep)))
    files = (file for folder in folders for file in sorted(folder.glob("*.jinja")))
    named = {file.stem: file for file in files if "training" not in file.stem}
    wanted = (name for name in named if FAMILIES.match(name) and "firefunction" not in name)
    return {name: named[name].read_text(encoding="utf-8") for name in wanted}


def template_of(source):
    """With its markers as tokens, which are special where they have bars or square brackets."""
    tokenizer = chat_tokenizer()
    ends = [end for end in ENDS if end in source or end == "</s>"]
    ends = [end for end in ends if end != "<|end|>" or not re.search(r"<\|(start|begin)\|>", source)]
    special = re.findall(r"<[|\uff5c][^<>\s]*>|<[^<>\s]*\|>|\[/?[A-Z_]{4,}\]", source)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": ends + special})
    tokenizer.add_tokens([tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source])
    tokenizer.chat_template = source
    stops = tokenizer.convert_tokens_to_ids(ends)
    return Template(tokenizer, stops), tokenizer, stops


def read(expected, reply, size=1):
    """In pieces of that size."""
    reader, starts = ReplyReader(expected), range(0, len(reply) + 1, size)
    return Parts.joined([reader.add(reply[at : at + size], last=at + size > len(reply)) for at in starts])
