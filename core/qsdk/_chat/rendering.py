"""Runs a chat template in Jinja's sandbox, with what transformers gives one."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox


def render(tokenizer: Any, messages: Sequence[Mapping[str, Any]], tools: Any = None, **variables: Any) -> str:
    source = tokenizer.chat_template
    if isinstance(source, Mapping):
        name = "tool_use" if tools is not None and "tool_use" in source else "default"
        source = source[name] if name in source else _refuse("none of the model's templates is named default")
    usual = {"documents": None, "add_generation_prompt": False, **tokenizer.special_tokens_map}
    stated = [{key: value for key, value in message.items() if value is not None} for message in messages]
    return _compiled(source).render(usual | variables, messages=stated, tools=None if tools is None else list(tools))


class _Generation(jinja2.ext.Extension):
    """This tag marks what a model is trained on, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(jinja2.utils.Namespace):
    """Python and Jinja call an attribute such as __html__ themselves, which would be outside the sandbox."""

    def __init__(self, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"a template may not set {name}")
        super().__setitem__(name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: bool) -> str:
    """Jinja's own escapes HTML."""
    order = more.get("sort_keys", False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=order)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    extensions = [_Generation, jinja2.ext.loopcontrols]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    # Functions, and not classes, whose methods would get round the sandbox.
    sandbox.globals["dict"] = lambda *pairs, **named: dict(*pairs, **named)
    sandbox.globals["namespace"] = lambda *pairs, **named: _Namespace(*pairs, **named)
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    sandbox.globals["raise_exception"] = _refuse
    return sandbox.from_string(source)
