import contextlib
import dataclasses
import fnmatch
import functools
import os
import sys
import textwrap
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from qsdk._cli import options, quantizing
from qsdk._cli.conformance_output import print_report, print_result
from qsdk._cli.output import JsonFlag
from qsdk._conformance.cases import all_cases
from qsdk._conformance.checks import check_operator, parse_case, run_case
from qsdk._conformance.evidence import load_failure
from qsdk._conformance.known_failures import apply_known_failures, read_known_failures
from qsdk._conformance.outcome import FAILED, KNOWN_FAILURE, PASSED, Result
from qsdk._conformance.page import as_html
from qsdk._conformance.report import Report
from qsdk._conformance.runner import Runner, Setup, running
from qsdk._conformance.shrinking import shrink as shrink_failure
from qsdk._conformance.target import Target
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import get_backend
from qsdk._environment import environment
from qsdk._errors import BackendError, InvalidValueError, plain
from qsdk._files import check_writable, write_text
from qsdk._progress import track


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
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, max=64, help="Worker processes. [default: 1, or 2 for cpu]")
    ] = None,
    max_failures: Annotated[int | None, typer.Option(min=1, help="Stop after this many failures.")] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the case ids, and run nothing.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write a JSON report here.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write a JUnit XML report here.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    json: JsonFlag = False,
    shrink: Annotated[int, typer.Option(min=0, help="How many kinds of failure to shrink to a smallest case.")] = 3,
    save_failures: Annotated[Path | None, typer.Option(help="Write each failure's tensors to this folder.")] = None,
    replay: Annotated[Path | None, typer.Option(help="Run a saved failure again, in this process.")] = None,
    speed: Annotated[bool, typer.Option("--speed", help="Also time it, beside reference and the memory.")] = False,
    model: Annotated[str | None, typer.Option(help="In place of the cases, run this model's own layers.")] = None,
    scheme: quantizing.Scheme = None,
    dtype: options.DtypeOption = None,
    gguf_file: options.GgufOption = None,
) -> None:
    """Hold a backend to the operator spec. Exits with 1 on any unexpected result."""
    if replay:
        if model or filters or case_ids or report or junit or html or json or save_failures or speed or list_only:
            raise InvalidValueError("--replay goes only with --backend, --emulate and --device")
        return _replay(replay, backend, emulate, device)
    if not model and (scheme or dtype or gguf_file):
        raise InvalidValueError("--scheme, --dtype and --gguf-file go with --model")
    if speed and emulate:
        raise InvalidValueError("an emulator's speed means nothing; leave out --speed")
    choose = functools.partial(
        _choose, sample=sample, seed=seed, filters=filters or [], ids=case_ids or [], required=required
    )
    every: Sequence[Any] = () if model else all_cases(full, seed, random)
    cases = [] if model else choose(every)
    if list_only and not model:
        return print("\n".join(case.id for case in cases))
    for path in filter(None, (report, junit, html, save_failures and save_failures / "failure")):
        check_writable(path)
    known = read_known_failures(known_failures) if known_failures else {}
    for stale in (
        sorted(known.keys() - {case.id for case in all_cases(True, seed, random)}) if known and not model else ()
    ):
        print(plain(f"warning: {known_failures} names {stale}, which is no case"), file=sys.stderr)

    loader = ("qsdk._cli.conformance_model:load", model, scheme, dtype, gguf_file) if model else None
    setup = Setup(backend or get_backend(), emulate, device, timeout, full or bool(case_ids), save_failures, loader)
    started, results, failures = time.perf_counter(), [], 0
    # Another backend's device may be one process's alone.
    jobs = jobs or (2 if setup.backend in ("cpu", REFERENCE) and len(cases) > 1000 and not max_failures else 1)
    with running(setup, jobs) as (runner, run_all):
        if model:
            cases = choose(every := runner.parts)
        if list_only:
            return print(plain("\n".join(case.id for case in cases)))
        outcomes = run_all(cases)
        for _ in track(cases, f"Testing {setup.backend}", logged=True):
            results.append(apply_known_failures(next(outcomes), known))
            failures += results[-1].status == FAILED
            if failures == max_failures:
                break
    repeated = {"--device": device, "--seed": seed, "--random": random > 100 and random, "--model": model}
    repeated |= {"--scheme": scheme, "--dtype": dtype, "--gguf-file": gguf_file}
    words = ["--emulate"] * emulate + ["--full"] * full
    words += [word for flag, value in repeated.items() if value for word in (flag, str(value))]
    complete = {result.id for result in results} >= {case.id for case in every}
    run = Report(
        setup.backend, runner.target, environment(), words, complete, results, time.perf_counter() - started, model
    )
    for result in [r for r in run.distinct_problems if r.status == FAILED and not model][:shrink]:
        _shrink(next(case for case in cases if case.id == result.id), result, setup, run)
    if speed:
        _time(run)

    for file, render in ((report, Report.as_json), (junit, Report.as_junit), (html, as_html)):
        if file:
            write_text(file, render(run))
    if json:
        print(run.as_json(), end="")
    else:
        print_report(run)
    if run.problems or not run.counts[PASSED] + run.counts[KNOWN_FAILURE]:  # all declined is no success
        raise typer.Exit(1)
    return None


def _choose(
    every: Sequence[Any], sample: int, seed: int, filters: list[str], ids: list[str], required: bool
) -> list[Any]:
    drawn = [case for case in every if (zlib.crc32(case.id.encode()) + seed) % sample == 0]
    listed = {case.id for case in every}
    chosen = [
        case
        for case in (*drawn, *(parse_case(text) for text in dict.fromkeys(ids) if text not in listed))
        if (case.required or not required)
        and (not ids or case.id in ids)
        and all(fnmatch.fnmatchcase(case.id, f"*{pattern}*") for pattern in filters)
    ]
    if not chosen:
        raise InvalidValueError(f"no case matches {' and '.join(filters) or 'these options'}; --list shows the ids")
    return chosen


def _shrink(case: Any, failure: Result, setup: Setup, report: Report) -> None:
    if "process hung" in failure.message:  # each try would take as long
        return
    print(plain(f"Shrinking {case.id}"), file=sys.stderr, flush=True)
    with contextlib.suppress(BackendError), contextlib.closing(Runner(dataclasses.replace(setup, full=True))) as runner:
        shrunk = shrink_failure(case, failure, functools.partial(runner.run, save=False))
        lines = [f"found: {finding}" for finding in shrunk.findings]
        if shrunk.case != case:
            shrunk.result.file = runner.run(shrunk.case).file if setup.save else ""
            lines += [f"smallest: {shrunk.case.id}", textwrap.indent(report.account(shrunk.result), "  ")]
        failure.findings = "\n".join(lines)


def _time(report: Report) -> None:
    from qsdk._bench.beside_reference import speed_beside_reference

    if report.problems or report.target["emulated"]:  # this process has to outlive the backend
        print("warning: a backend that fails or is emulated is not timed", file=sys.stderr)
        return
    try:
        report.speed = speed_beside_reference(report.backend, torch.device(report.target["device"]))
    except BackendError as error:
        print(plain(f"warning: {error}"), file=sys.stderr)


def _replay(path: Path, backend: str | None, emulate: bool, device: str | None) -> None:
    """With no worker, so that a debugger that runs this command is in the backend's process."""
    saved = load_failure(path)
    own = backend in (None, saved.backend)
    target = Target(
        backend or saved.backend, emulate or (own and saved.emulate), device or (saved.device if own else None)
    )
    check = functools.partial(check_operator, operands=saved.operands) if saved.operands else None
    errors: list[Exception] = []
    result = run_case(saved.case, target, check, errors.append)
    print_result(dataclasses.replace(result, id=saved.id), result.message)
    if errors and os.environ.get("QSDK_TRACEBACK"):
        raise errors[0]
    if result.status != PASSED:
        raise typer.Exit(1)
