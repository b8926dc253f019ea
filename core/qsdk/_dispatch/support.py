"""Whether one backend takes one call: first by what it declared, then by its own answer."""

from qsdk._dispatch.interface import Backend, Call
from qsdk._spec.format import GroupedFormat


def refusal(backend: Backend, call: Call) -> str | None:
    format = call.format
    if format.kind not in backend.kinds:
        return f"it does not take {format.kind} weights"
    if isinstance(format, GroupedFormat) and format.bits not in backend.bits:
        return f"it does not take {format.bits}-bit codes"
    if missing := format.features.difference(backend.features):
        return f"it does not take weights with {', '.join(sorted(missing))}"
    answer = backend.supports(call)
    if answer is True:
        return None
    return answer if isinstance(answer, str) and answer else f"supports() returned {answer!r} and no reason"
