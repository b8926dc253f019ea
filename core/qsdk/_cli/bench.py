import dataclasses
import re
from typing import Annotated

import typer

from qsdk._bench.layers import MEMORY_READ, PEERS, QSDK, Settings, Timing, bench_shape
from qsdk._cli.options import BackendOption, SchemeOption, parse_dtype, select
from qsdk._cli.output import JsonFlag, plain, print_json, print_table
from qsdk._dispatch.selection import default_device
from qsdk._environment import environment
from qsdk._errors import InvalidValueError, unknown
from qsdk._progress import track
from qsdk._spec.schemes import check_options


def bench(
    shapes: Annotated[
        list[str] | None, typer.Option("--shape", help="NxK; may be repeated. [default: 4096x4096]")
    ] = None,
    rows: Annotated[str, typer.Option(help="Row counts of the input, with commas between.")] = "1,4,8,32,512",
    scheme: SchemeOption = "nf4",
    dtype: Annotated[str, typer.Option(help="Of the input: bf16, fp16 or fp32.")] = "bf16",
    backend: BackendOption = None,
    peers: Annotated[str, typer.Option(help=f"all, none, or some of: {', '.join(PEERS)}.")] = "all",
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each library gets; the median is shown.")] = 7,
    pool: Annotated[int, typer.Option(min=0, help="MB of weights that each library cycles through.")] = 300,
    json: JsonFlag = False,
) -> None:
    """Time a layer in qsdk and its peers, interleaved, with weights out of cache."""
    sizes = [_numbers("--shape", shape, "4096x4096", count=2) for shape in shapes or ["4096x4096"]]
    row_counts = _numbers("--rows", rows, "1,8,512")
    check_options(scheme, None, True)
    served = select(backend)
    settings = Settings(scheme, parse_dtype(dtype), default_device(), _peers(peers), rounds, pool * 10**6)
    timings = [t for n, k in track(sizes, "Timing") for t in bench_shape(n, k, row_counts, settings)]
    if json:
        facts = {"backend": served, "scheme": scheme, "dtype": dtype, "rounds": rounds, "pool_mb": pool}
        print_json({**facts, "environment": environment(), "timings": [dataclasses.asdict(t) for t in timings]})
        return
    print(plain(f"{scheme} on {served}; {dtype} input; median microseconds, and in brackets times qsdk's"))
    for n, k in sizes:
        _print_shape([timing for timing in timings if (timing.n, timing.k) == (n, k)], row_counts)


def _numbers(option: str, text: str, example: str, count: int | None = None) -> list[int]:
    parts = re.split("[xX,\u00d7]", text.replace(" ", ""))
    if not all(re.fullmatch("[1-9][0-9]{0,8}", part) for part in parts) or len(parts) != (count or len(parts)):
        raise InvalidValueError(f"{option} {text!r} is not valid; write it like {example}")
    return [int(part) for part in parts]


def _peers(text: str) -> list[str]:
    names = {"all": list(PEERS), "none": []}.get(text, [name.strip() for name in text.split(",")])
    for name in names:
        if name not in PEERS:
            raise unknown("peer", name, PEERS)
    return names


def _print_shape(timings: list[Timing], row_counts: list[int]) -> None:
    found = {(timing.library, timing.rows): timing for timing in timings}

    def cell(library: str, rows: int) -> str:
        time, ours = found[library, rows].microseconds, found[QSDK, rows].microseconds
        if time is None or ours is None:
            return "-"
        return f"{time:.0f}" if library == QSDK else f"{time:.0f} ({time / ours:.2f})"

    def error(library: str) -> str:
        errors = [timing.error for timing in timings if timing.library == library and timing.error is not None]
        return f"{max(errors):.1e}" if errors else "-"

    libraries = list(dict.fromkeys(timing.library for timing in timings))
    columns = (f"{timings[0].n}x{timings[0].k}", *(f"{rows} row{'s' * (rows > 1)}" for rows in row_counts), "error")
    print_table(columns, ((name, *(cell(name, rows) for rows in row_counts), error(name)) for name in libraries))
    for note in dict.fromkeys(f"{timing.library}: {timing.note}" for timing in timings if timing.note):
        print(plain(note))
    limit, ours = (found[name, min(row_counts)].microseconds for name in (MEMORY_READ, QSDK))
    if limit and ours:
        print(f"At {min(row_counts)} row(s), qsdk runs at {limit / ours:.0%} of the speed of reading its bytes.")
