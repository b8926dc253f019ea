"""One run's results, and what follows from them."""

import dataclasses
import json
import re
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from qsdk._conformance.outcome import DECLINED, FAILED, KNOWN_FAILURE, NOT_RUN, PASSED, PROBLEMS, STATUSES, Result
from qsdk._conformance.real_model import LOGITS
from qsdk._dispatch.interface import API_VERSION

COLUMNS = ("dequantize", "gemv", "matmul", "backward", "experts")
_COLUMN_OF = {"matmul_4bit": "matmul", "linear": "matmul", "matmul_experts": "experts", "bound": "bind"}
OPERATORS = (*COLUMNS, "embedding", "bind", "steps")
SPEED_LEGEND = "Median times, and in brackets times the backend's. No product is faster than reading its weight."


@dataclass
class Report:
    backend: str
    target: dict[str, Any]  # device, description, package, emulated
    environment: dict[str, str]
    options: list[str]  # the arguments that a command needs to repeat one case
    complete: bool  # no filter left a case out
    results: list[Result]
    seconds: float
    model: str | None = None  # the results are those of its layers
    speed: dict[str, Any] | None = None

    @property
    def verification(self) -> str:
        return "emulated" if self.target["emulated"] else "on hardware"

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(result.status for result in self.results)
        return {status: counted[status] for status in STATUSES}

    @property
    def problems(self) -> list[Result]:
        return [result for result in self.results if result.status in PROBLEMS]

    @property
    def distinct_problems(self) -> list[Result]:
        """One fault fails many cases. These are the first of each operator and kind of message."""
        firsts: dict[tuple[str, str], Result] = {}
        for result in self.problems:
            named = re.search("(?:likely cause|first wrong stage)(.*)", result.message)
            cause = named[1] if named else re.split("elements (?:of .* )?are wrong", result.message)[0]
            firsts.setdefault((result.id.split("/")[1], re.sub(r"[\d\s]+", " ", cause)[:30]), result)
        return list(firsts.values())

    @property
    def conforms(self) -> bool:
        """A required case counts only by passing: listing it as a known failure does not make up for it."""
        required = all(result.status == PASSED for result in self.results if result.required)
        return self.complete and required and not self.problems and not self.model

    @property
    def verdict(self) -> str:
        if self.problems:
            return f"{self.backend} does not conform"
        if self.model and self.complete and self.counts[PASSED] == len(self.results):
            return f"{self.backend} gives the right results for {self.model} ({self.verification})"
        if self.model or not self.complete:
            return f"{self.backend}: no unexpected failure among the cases chosen"
        if not self.conforms:
            return f"{self.backend} has no unexpected failure, but does not yet pass every required case"
        return f"{self.backend} conforms to API version {API_VERSION} ({self.verification})"

    def repeat_command(self, result: Result) -> str:
        return shlex.join(["qsdk", "conformance", "--backend", self.backend, *self.options, "--case", result.id])

    def account(self, result: Result) -> str:
        replayable = result.file and not result.id.endswith(f"/{LOGITS}")
        replay = f"replay: {shlex.join(['qsdk', 'conformance', '--replay', result.file])}" if replayable else ""
        return "\n".join(
            filter(None, (result.message, f"repeat: {self.repeat_command(result)}", replay, result.findings))
        )

    def operators(self) -> dict[str, dict[str, int]]:
        """For each, how many cases its own kernel passed, how many the core composed, and how the others ended."""
        counted: dict[str, Counter[str]] = {name: Counter() for name in OPERATORS}
        for result in self.results:
            category, operator = result.id.split("/")[:2]
            if (name := "steps" if category == "steps" else _COLUMN_OF.get(operator, operator)) in counted:
                counted[name][result.kernel or result.status] += 1
        return {name: dict(counts) for name, counts in counted.items() if counts}

    def speed_table(self) -> tuple[list[str], list[list[str]]]:
        """Its header and its rows."""
        assert self.speed
        counts, times = self.speed["rows"], self.speed["microseconds"]
        header = [self.speed["layer"], *(f"{count} row{'s' * (count > 1)}" for count in counts)]
        ours = times[self.backend]
        return header, [
            [name, *(f"{t:.0f} us ({t / o:.2f})" for t, o in zip(own, ours, strict=True))]
            for name, own in times.items()
        ]

    def support(self) -> dict[str, dict[str, str]]:
        """weight -> operator -> own, composed, partly own, partly declined, declined or failed."""
        seen: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for result in self.results:
            _, operator, weight = result.id.split("/")[:3]
            column = _COLUMN_OF.get(operator, operator)
            if column in COLUMNS and result.status != NOT_RUN and result.kernel != "core":
                seen[re.sub(r"-(g\d+|row)$", "", weight)][column].add(result.kernel or result.status)
        return {weight: {column: _cell(marks) for column, marks in row.items()} for weight, row in seen.items()}

    def summary(self) -> dict[str, Any]:
        kernels = Counter(result.kernel for result in self.results if result.status == PASSED)
        return {
            "backend": self.backend,
            "api_version": API_VERSION,
            **self.target,
            "verification": self.verification,
            "conforms": self.conforms,
            "environment": self.environment,
            "seconds": round(self.seconds, 1),
            "total": len(self.results),
            "counts": self.counts,
            "passed_by": {kind: kernels[kind] for kind in ("own", "composed", "core")},
            "rounded_inputs": dict(Counter(result.rounding for result in self.results if result.rounding)),
            "operators": self.operators(),
            "support": self.support(),
            **{name: value for name, value in (("model", self.model), ("speed", self.speed)) if value},
        }

    def as_json(self) -> str:
        cases = [dataclasses.asdict(result) for result in self.results]
        for case, result in zip(cases, self.results, strict=True):
            if result.status in (FAILED, KNOWN_FAILURE):
                case["repeat"] = self.repeat_command(result)
        return json.dumps({**self.summary(), "cases": cases}, indent=1) + "\n"

    def as_junit(self) -> str:
        skipped = (DECLINED, NOT_RUN, KNOWN_FAILURE)
        suite = ElementTree.Element(
            "testsuite",
            name=f"qsdk conformance: {self.backend} ({self.verification})",
            tests=str(len(self.results)),
            failures=str(len(self.problems)),
            errors="0",
            skipped=str(sum(self.counts[status] for status in skipped)),
            time=f"{self.seconds:.3f}",
        )
        for result in self.results:
            group = f"{self.backend}.{result.id.split('/')[0]}"
            case = ElementTree.SubElement(suite, "testcase", classname=group, name=result.id, time=str(result.seconds))
            if result.status in skipped:
                ElementTree.SubElement(case, "skipped", message=f"{result.status}: {result.message}")
            elif result.status != PASSED:
                failure = ElementTree.SubElement(case, "failure", message=result.message.partition("\n")[0])
                failure.text = self.account(result)
        # XML cannot hold these even as escapes, and a crashing driver prints anything.
        text = re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "\ufffd", ElementTree.tostring(suite, "unicode"))
        return f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites>{text}</testsuites>'


def _cell(marks: set[str]) -> str:
    if marks & {FAILED, KNOWN_FAILURE}:
        return FAILED
    if len(marks) == 1:
        return next(iter(marks))
    return "partly declined" if DECLINED in marks else "partly own"
