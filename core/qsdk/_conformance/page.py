"""A report as one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Iterable
from html import escape

from qsdk._conformance.outcome import DECLINED, FAILED, KNOWN_FAILURE, NOT_RUN, PASSED, UNEXPECTED_PASS, Result
from qsdk._conformance.report import COLUMNS, SPEED_LEGEND, Report

_STYLE = """
:root { color-scheme: light dark; --good: #1a7f3733; --mid: #d4a72c33; --bad: #cf222e40; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; padding: .6rem 1rem; border-radius: 6px } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse } th, td { border: 1px solid var(--line); padding: .2rem .8rem; text-align: left }
.own, .passed { background: var(--good) } .composed, .partly { background: var(--mid) }
.failed { background: var(--bad) }
.declined { opacity: .6 } summary { cursor: pointer; overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; border-left: 3px solid var(--line); padding-left: 1rem }
"""


def as_html(report: Report) -> str:
    summary = report.summary()
    mood = "failed" if report.problems else "passed" if report.conforms else "partly"
    counts = {**report.counts, **{f"passed: {kind}": n for kind, n in summary["passed_by"].items()}}
    facts = {
        "verified": report.verification,
        **{k: report.target[k] for k in ("package", "version", "device", "description")},
    }
    support = "".join(
        f"<tr><th>{escape(weight)}</th>{''.join(_cell(row.get(column, '')) for column in COLUMNS)}</tr>"
        for weight, row in summary["support"].items()
    )
    sections = [
        f'<h1 class="{mood}">{escape(report.verdict)}</h1>',
        f"<p>{len(report.results)} cases in {report.seconds:.0f} seconds.</p>",
        f"<table>{_row('th', counts)}{_row('td', counts.values())}</table>",
        *(_each(report, status) for status in (FAILED, UNEXPECTED_PASS, KNOWN_FAILURE)),
        "<h2>Support</h2><p><b>own</b>: the backend's kernel. "
        "<b>composed</b>: built by the core from its dequantize.</p>",
        f"<table>{_row('th', ('weight', *COLUMNS))}{support}</table>",
        *(
            f"<p>As it declared, in {count} cases it was allowed to round inputs {escape(rounding)}.</p>"
            for rounding, count in summary["rounded_inputs"].items()
        ),
        _speed(report),
        *(_grouped(report, status) for status in (DECLINED, NOT_RUN, PASSED)),
        "<h2>Environment</h2>",
        f"<table>{''.join(_row('td', fact) for fact in {**facts, **report.environment}.items())}</table>",
    ]
    head = f'<meta charset="utf-8"><title>qsdk conformance: {escape(report.backend)}</title><style>{_STYLE}</style>'
    viewport = '<meta name="viewport" content="width=device-width, initial-scale=1">'
    body = "\n".join(sections)
    return f'<!doctype html>\n<html lang="en"><head>{head}{viewport}</head><body>\n{body}</body></html>\n'


def _speed(report: Report) -> str:
    if not report.speed:
        return ""
    header, rows = report.speed_table()
    table = _row("th", header) + "".join(_row("td", row) for row in rows)
    return (
        f"<h2>Speed</h2><p>{escape(SPEED_LEGEND)}</p><table>{table}</table><p>Next: {escape(report.speed['next'])}.</p>"
    )


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"


def _cell(mark: str) -> str:
    return f'<td class="{escape(mark.partition(" ")[0])}">{escape(mark)}</td>'


def _details(title: str, body: str, expanded: bool = False) -> str:
    return f"<details{' open' * expanded}><summary>{escape(title)}</summary><pre>{escape(body)}</pre></details>"


def _section(status: str, count: int, items: Iterable[str]) -> str:
    return f"<h2>{status.capitalize()} ({count})</h2>{''.join(items)}" if count else ""


def _each(report: Report, status: str) -> str:
    results = [result for result in report.results if result.status == status]
    items = [_details(result.id, report.account(result), expanded=index < 3) for index, result in enumerate(results)]
    if len(items) > 10:
        items[10:] = [f"<details><summary><b>{len(items) - 10} more</b></summary>{''.join(items[10:])}</details>"]
    return _section(status, len(results), items)


def _grouped(report: Report, status: str) -> str:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in report.results:
        if result.status == status:
            groups[result.message or f"{result.id.split('/')[0]}, {result.kernel}"].append(result)
    items = (_details(f"{why} ({len(group)})", "\n".join(r.id for r in group)) for why, group in groups.items())
    return _section(status, report.counts[status], items)
