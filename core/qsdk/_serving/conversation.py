"""From a conversation with its tools to a prompt and a grammar, for the two routes that have one."""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from qsdk._chat.grammar import ReplyGrammar
from qsdk._chat.reply import Expected
from qsdk._chat.template import Prompt
from qsdk._engine.guide import lark_of
from qsdk._engine.params import SamplingParams, StructuredOutputsParams
from qsdk._errors import ContextLengthError
from qsdk._llm.service import Service
from qsdk._serving.errors import ApiError, blaming, unsupported
from qsdk._serving.fields import Objects, Part, validated
from qsdk._serving.jobs import Job

MAX_MESSAGES, MAX_TOOLS = 4096, 128
Messages = Annotated[Objects, Field(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[Objects, Field(max_length=MAX_TOOLS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Function(Part, extra="allow"):
    """Any other member goes to the template, as `return` does."""

    name: Annotated[str, Field(pattern=r"^[\w./-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


def functions_of(tools: list[dict[str, Any]], nested: bool) -> list[Function]:
    """Chat completions put each in a member of its own, and responses do not."""
    functions = list[Function]()
    for number, tool in enumerate(tools):
        if tool.get("type") != "function":
            raise unsupported(f"tools[{number}].type", "a tool must be a function")
        given = tool.get("function") if nested else {**tool, "type": None}
        functions.append(function := validated(Function, given, f"tools[{number}]" + ".function" * nested))
        if sum(other.name == function.name for other in functions) > 1:
            raise ApiError(f"two tools are named {function.name}", f"tools[{number}]")
    return functions


@dataclass
class Conversation:
    messages: list[dict[str, Any]]
    functions: list[Function] = field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    effort: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # the template's
    structure: StructuredOutputsParams | None = None
    structure_field: str = "response_format"
    param: str = "messages"  # where the request has them

    def start(self, job: Job, params: SamplingParams, count: int, salt: str) -> None:
        service, (mode, allowed) = job.service, self._choice()
        prompt = self.prompt(service, service.context)
        with blaming(self.param):
            service.room_after(prompt.tokens)
        schemas = {function.name: function.parameters for function in allowed}
        expected = dataclasses.replace(
            prompt.expected,
            tools=schemas,
            one_call=not self.parallel_tool_calls or mode == "named",
            structured=bool(self.structure),
        )
        binds = mode != "auto" or len(allowed) < len(self.functions) or any(each.strict for each in allowed)
        with blaming("tools" if allowed and not self.structure else self.structure_field):
            if self.structure or (allowed and binds):
                grammar = self._grammar(service, expected, allowed, forced=mode in ("required", "named"))
                params = dataclasses.replace(params, structured_outputs=StructuredOutputsParams(grammar=grammar))
            job.add(prompt.tokens, params, count, salt, expected=expected)

    def prompt(self, service: Service, most: int) -> Prompt:
        self._check_messages(most)
        mode, allowed = self._choice()
        shown = (each.model_dump(exclude_unset=True) for each in (self.functions if allowed else ()))
        tools = [{"type": "function", "function": function} for function in shown]
        variables = ({"reasoning_effort": self.effort} if self.effort else {}) | self.variables
        thinks = self.variables.get("enable_thinking", self.effort and self.effort != "none")
        with blaming(self.param):
            return service.template.prompt(self.messages, tools, variables, thinks, mode in ("required", "named"), most)

    def _check_messages(self, most: int) -> None:
        with blaming(self.param):
            if len(self.messages) > most:
                raise ContextLengthError(f"there are more messages than the {most} tokens that the model holds")
        for number, message in enumerate(self.messages):
            if message.get("role") not in _ROLES:
                raise ApiError(
                    f"the role of message {number} must be one of {', '.join(_ROLES)}", f"messages[{number}].role"
                )
            for name in (name for name in ("audio", "function_call") if message.get(name)):
                raise unsupported(f"messages[{number}].{name}")

    def _choice(self) -> tuple[str, list[Function]]:
        """Whether a call is "auto", "required" or "named", and which tools it may be of."""
        given, by_name = self.tool_choice, {function.name: function for function in self.functions}
        if given in ("auto", "none", "required"):
            mode, names = given, list(by_name) * (given != "none")
        elif isinstance(given, dict) and given.get("type") == "function":
            mode, names = "named", [_name_in(given)]
        elif isinstance(given, dict) and given.get("type") == "allowed_tools":
            holder = inner if isinstance(inner := given.get("allowed_tools"), dict) else given
            mode, listed = holder.get("mode"), holder.get("tools")
            if mode not in ("auto", "required") or not isinstance(listed, list):
                raise ApiError("allowed_tools needs a mode of auto or required, and a list of tools", "tool_choice")
            names = list(dict.fromkeys(map(_name_in, listed)))
        else:
            raise ApiError("tool_choice must be auto, none, required, a function, or allowed_tools", "tool_choice")
        if not set(names) <= by_name.keys() or (mode == "required" and not names):
            raise ApiError("tool_choice asks for a function that is not in tools", "tool_choice")
        return mode, [by_name[name] for name in names]

    def _grammar(self, service: Service, expected: Expected, allowed: list[Function], forced: bool) -> str:
        text, strict = lark_of(self.structure) if self.structure else None, {each.name: each.strict for each in allowed}
        return ReplyGrammar(service.spelling.named).of(expected, text, strict, forced)


def _name_in(choice: Any) -> str:
    holder = choice.get("function", choice) if isinstance(choice, dict) else None
    return name if isinstance(holder, dict) and isinstance(name := holder.get("name"), str) else ""
