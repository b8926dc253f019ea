import fnmatch
import sys
import textwrap
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from qsdk._cli.output import JsonFlag, print_table
from qsdk._conformance.cases import Case, all_cases
from qsdk._conformance.known_failures import apply_known_failures, read_known_failures
from qsdk._conformance.outcome import DECLINED, FAILED, NOT_RUN, PASSED
from qsdk._conformance.page import as_html
from qsdk._conformance.report import Report
from qsdk._conformance.runner import running
from qsdk._dispatch.selection import get_backend
from qsdk._environment import environment
from qsdk._errors import InvalidValueError, plain
from qsdk._files import check_writable, write_text
from qsdk._progress import track

SHOWN_FAILURES = 10


def conformance(
    backend: Annotated[str | None, typer.Option(help="The backend to test. [default: the one in use]")] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run its emulator in place of the hardware.")] = False,
    device: Annotated[str | None, typer.Option(help="The device to run on, such as cuda:1.")] = None,
    filters: Annotated[
        list[str] | None,
        typer.Option("--filter", "-k", help="Only ids that contain this text or pattern; repeat to narrow."),
    ] = None,
    case_ids: Annotated[list[str] | None, typer.Option("--case", help="Only this case; may be repeated.")] = None,
    required: Annotated[bool, typer.Option("--required", help="Only the required set.")] = False,
    sample: Annotated[int, typer.Option(min=1, help="Only about one case in this many; --seed picks which.")] = 1,
    full: Annotated[bool, typer.Option("--full", help="Add the largest cases. They need about 10 GB.")] = False,
    random: Annotated[int, typer.Option(min=0, max=99_999, help="How many random cases to add.")] = 100,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the random cases and of --sample.")] = 0,
    known_failures: Annotated[Path | None, typer.Option(help="A file of case ids, each with a reason.")] = None,
    timeout: Annotated[float | None, typer.Option(min=0.1, help="Seconds after which a case has hung.")] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, max=64, help="Worker processes.")] = 1,
    max_failures: Annotated[int | None, typer.Option(min=1, help="Stop after this many failures.")] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the case ids, and run nothing.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write a JSON report here.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write a JUnit XML report here.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    json: JsonFlag = False,
) -> None:
    """Hold a backend to the operator spec. Exits with 1 on any unexpected result."""
    every = all_cases(full, seed, random)
    drawn = [case for case in every if (zlib.crc32(case.id.encode()) + seed) % sample == 0]
    cases = _choose(drawn, filters or [], case_ids or [], required)
    if list_only:
        print("\n".join(case.id for case in cases))
        return
    for path in filter(None, (report, junit, html)):
        check_writable(path)
    known = read_known_failures(known_failures) if known_failures else {}
    for stale in sorted(known.keys() - {case.id for case in all_cases(True, seed, random)}):
        print(plain(f"warning: {known_failures} names {stale}, which is no case"), file=sys.stderr)

    backend = backend or get_backend()
    started, results, failures = time.perf_counter(), [], 0
    with running(cases, jobs, backend, emulate, device, timeout) as (target, outcomes):
        for _ in track(cases, f"Testing {backend}"):
            results.append(apply_known_failures(next(outcomes), known))
            failures += results[-1].status == FAILED
            if failures == max_failures:
                break
    options = ["--emulate"] * emulate + ["--full"] * full + ["--device", device or ""] * bool(device)
    options += ["--seed", str(seed)] * bool(seed) + ["--random", str(random)] * (random > 100)
    complete = len(results) == len(every)
    run = Report(backend, target, environment(), options, complete, results, time.perf_counter() - started)

    for file, render in ((report, Report.as_json), (junit, Report.as_junit), (html, as_html)):
        if file:
            write_text(file, render(run))
    if json:
        print(run.as_json(), end="")
    else:
        _print(run)
    if run.problems or not run.counts[PASSED] + run.counts["known failure"]:  # all declined is no success
        raise typer.Exit(1)


def _choose(cases: Sequence[Case], filters: list[str], ids: list[str], required: bool) -> list[Case]:
    if absent := set(ids) - {case.id for case in cases}:
        raise InvalidValueError(f"there is no case {min(absent)}; --list shows the ids")
    chosen = [
        case
        for case in cases
        if (case.required or not required)
        and (not ids or case.id in ids)
        and all(fnmatch.fnmatchcase(case.id, f"*{pattern}*") for pattern in filters)
    ]
    if not chosen:
        raise InvalidValueError(f"no case matches {' and '.join(filters) or 'these options'}; --list shows the ids")
    return chosen


def _print(report: Report) -> None:
    # One fault fails many cases, so the first of each operator and cause comes before any repeat.
    kinds = {(r.id.split("/")[1], r.message.partition("likely cause")[2][:30]): r for r in reversed(report.problems)}
    firsts = {result.id for result in kinds.values()}
    for result in sorted(report.problems, key=lambda result: result.id not in firsts)[:SHOWN_FAILURES]:
        print(plain(f"{result.status.upper()} {result.id}\n{textwrap.indent(report.account(result), '  ')}\n"))
    if len(report.problems) > SHOWN_FAILURES:
        print(f"... and {len(report.problems) - SHOWN_FAILURES} more; --html or --report has them all.\n")

    target = report.target
    print(plain(f"{report.backend} on {target['device']}, {report.verification}: {target['description']}"))
    shown = [status for status, count in report.counts.items() if count or status in (PASSED, FAILED)]
    tally = Counter((result.id.split("/")[0], result.status) for result in report.results)
    categories = dict.fromkeys(category for category, _ in tally)
    print_table(("category", *shown), ((name, *(tally[name, status] for status in shown)) for name in categories))
    reasons = Counter((r.status, r.message) for r in report.results if r.status in (DECLINED, NOT_RUN))
    for (status, reason), count in reasons.most_common(8):
        print(plain(f"{status} ({count}): {reason}"))
    for rounding, count in Counter(report.summary()["rounded_inputs"]).most_common(8):
        print(f"allowed, as declared, to round inputs ({count}): {rounding}")
    own, composed, core = report.summary()["passed_by"].values()
    print(f"passes: {own} by its own kernels, {composed} composed by the core, {core} needing no kernel")
    counts = ", ".join(f"{report.counts[status]} {status}" for status in shown)
    print(plain(f"{counts} in {report.seconds:.0f} s\n{report.verdict}"))
