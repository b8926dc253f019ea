"""Checks a case of the category `steps`."""

from torch import Tensor

from qsdk._conformance.case import Case
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.stages import first_wrong_stage
from qsdk._conformance.step_scenes import Problem, Scene
from qsdk._conformance.target import Target
from qsdk._dispatch.interface import implements
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import current

_KEEPING = {"write_cache": "cache", "attend": "cache", "advance": "state"}  # the operators of each
STEP_OPERATORS = ("attention", "delta_rule", "feed_forward", "decoder", *_KEEPING)
STEP_SCENES = ("growing", "guessing", "rewritten", "twins", "threads", "invariant")


def step_tensors(case: Case) -> dict[str, Tensor]:
    return Problem.of(case).tensors()


def check_steps(case: Case, target: Target) -> str:
    """Gives who served it."""
    entry, kept = current().requested[0], _KEEPING.get(case.operator)
    methods = [f"new_{kept}"] if kept else ["new_cache", "new_state", "bind_decoder"]
    if entry.name != REFERENCE and not any(implements(entry.backend, method) for method in methods):
        raise NotRun(f"the backend has no {kept or 'decoder'} of its own")
    scene, name = (
        Scene(case, target),
        case.operator if kept else min(case.words.intersection(STEP_SCENES), default="alone"),
    )
    try:
        getattr(scene, name)()
    except Failure as failure:
        stage = first_wrong_stage(scene, name, failure)
        message = f"{failure}\nfirst wrong stage: {stage}" if stage else str(failure)
        raise Failure(message, failure.tensors | scene.problem.tensors()) from None
    return "own" if scene.is_own else "composed"
