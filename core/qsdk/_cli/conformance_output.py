"""A conformance report at the terminal."""

import textwrap
from collections import Counter

from qsdk._cli.output import print_table
from qsdk._conformance.outcome import DECLINED, FAILED, NOT_RUN, PASSED, Result
from qsdk._conformance.report import SPEED_LEGEND, Report
from qsdk._errors import plain

SHOWN_FAILURES = 10


def print_result(result: Result, account: str) -> None:
    print(plain(f"{result.status.upper()} {result.id}\n{textwrap.indent(account, '  ')}".rstrip() + "\n"))


def print_report(report: Report) -> None:
    firsts = {result.id for result in report.distinct_problems}
    for result in sorted(report.problems, key=lambda r: (not r.findings, r.id not in firsts))[:SHOWN_FAILURES]:
        print_result(result, report.account(result))
    if len(report.problems) > SHOWN_FAILURES:
        print(f"... and {len(report.problems) - SHOWN_FAILURES} more; --html or --report has them all.\n")

    target = report.target
    package = f"{target['package']} {target['version']}".strip()
    title = f"{report.backend} ({package}) on {target['device']}, {report.verification}: {target['description']}"
    print(plain(title).removesuffix(": "))
    shown = [status for status, count in report.counts.items() if count or status in (PASSED, FAILED)]
    tally = Counter((result.id.split("/")[0], result.status) for result in report.results)
    categories = dict.fromkeys(category for category, _ in tally)
    print_table(("category", *shown), ((name, *(tally[name, status] for status in shown)) for name in categories))
    if operators := report.operators():
        marks = ["own", "composed", *shown[1:]]
        print_table(("operator", *marks), ((name, *(own.get(m, 0) for m in marks)) for name, own in operators.items()))
    if report.speed:
        print(SPEED_LEGEND)
        print_table(*report.speed_table())
        print(f"Next: {report.speed['next']}.")
    reasons = Counter((r.status, r.message) for r in report.results if r.status in (DECLINED, NOT_RUN))
    for (status, reason), count in reasons.most_common(8):
        print(plain(f"{status} ({count}): {reason}"))
    for rounding, count in Counter(report.summary()["rounded_inputs"]).most_common(8):
        print(f"allowed, as declared, to round inputs ({count}): {rounding}")
    own, composed, core = report.summary()["passed_by"].values()
    print(f"passes: {own} by its own kernels, {composed} composed by the core, {core} needing no kernel")
    counts = ", ".join(f"{report.counts[status]} {status}" for status in shown)
    print(plain(f"{counts} in {report.seconds:.0f} s\n{report.verdict}"))
