from typing import Any

import typer

from qsdk._cli.output import JsonFlag, print_json, print_table
from qsdk._dispatch import hardware
from qsdk._dispatch.registry import Entry, registry
from qsdk._dispatch.selection import get_backend
from qsdk._environment import environment
from qsdk._errors import QsdkError, describe, plain


def doctor(json: JsonFlag = False) -> None:
    """Show each backend, whether it runs here, and what to install for hardware that none serves."""
    backends = [_row(entry) for entry in registry().entries]
    served = {row["name"] for row in backends if row["available"]}
    hints = [f"{found.title} found: {found.hint}" for found in hardware.seen() if found.backend not in served]
    try:
        selected, error = get_backend(), None
    except QsdkError as problem:
        selected, error = None, str(problem)

    if json:
        facts = {"environment": environment(), "selected": selected, "error": error}
        print_json({**facts, "backends": backends, "hints": hints})
    else:
        print(", ".join(f"{name} {value}" for name, value in environment().items()))
        rows = ((r["name"], r["device_type"] or "-", r["package"], r["status"], r["details"]) for r in backends)
        print_table(("backend", "device", "package", "status", "details"), rows)
        print(plain("\n".join([f"error: {error}" if error else f"Default backend: {selected}", *hints])))
    if error:
        raise typer.Exit(1)


def _row(entry: Entry) -> dict[str, Any]:
    problem = entry.problem()
    try:
        details = problem or entry.backend.describe()
    except Exception as error:
        details = f"its describe() raised {describe(error)}"
    return {
        "name": entry.name,
        "device_type": entry.device_type or ("any" if entry.info else None),
        "package": entry.package,
        "available": not problem,
        "status": "broken" if entry.fault else "unavailable" if problem else "ready",
        "details": str(details),
    }
