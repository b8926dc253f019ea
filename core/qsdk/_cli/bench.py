import dataclasses
import importlib.util
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from qsdk._bench.layers import MEMORY_READ, PEERS, QSDK, Settings, Timing, bench_shape, label, random_weight
from qsdk._bench.models import MODEL_PEERS, SHAPES, Job, bench_model
from qsdk._bench.operators import EARLIER_TOKENS
from qsdk._bench.plot import plot as draw
from qsdk._bench.plot import plot_requests
from qsdk._bench.random_models import MIXES
from qsdk._cli.options import BackendOption, parse_dtype, select
from qsdk._cli.output import JsonFlag, print_json, print_table
from qsdk._dispatch.interface import implements
from qsdk._dispatch.registry import registry
from qsdk._dispatch.selection import default_device, get_backend
from qsdk._environment import environment, new_graph
from qsdk._errors import InvalidValueError, MissingPackageError, plain, unknown
from qsdk._files import check_writable
from qsdk._ops.quantizer import quantize
from qsdk._progress import track
from qsdk._spec.format import dtype_name
from qsdk._spec.schemes import SCHEMES, check_options


def bench(
    shapes: Annotated[list[str] | None, typer.Option("--shape", help="NxK; repeatable. [default: 4096x4096]")] = None,
    rows: Annotated[str, typer.Option(help="Row counts of the input, with commas between.")] = "1,4,8,32,512",
    scheme: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(SCHEMES)}; for a Llama also {', '.join(MIXES)}. [default: nf4, or q4_0]"),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16 or fp32. [default: bf16, or a GGUF file's]")] = None,
    backend: BackendOption = None,
    peers: Annotated[
        str, typer.Option(help=f"all, none, or some of: {', '.join(PEERS)}; for a model, {', '.join(MODEL_PEERS)}.")
    ] = "all",
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each library gets; the median is shown.")] = 7,
    pool: Annotated[int, typer.Option(min=0, help="MB of weights that each library cycles through.")] = 300,
    plot: Annotated[Path | None, typer.Option(help="Draw the result to this .png or .svg file.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help=f"Time a GGUF file, or a model of the shape of a folder, a hub id or {', '.join(SHAPES)}."),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of a whole model's prefill.")] = 512,
    depth: Annotated[int, typer.Option(min=0, help="Also time decoding after this many tokens; 0 for not.")] = 2048,
    requests: Annotated[
        str, typer.Option(help="For a model: how many requests come together, with commas between; 0 for none.")
    ] = "1,4,16",
    graphs: Annotated[bool, typer.Option("--graphs", help="On a GPU, time calls captured in a graph.")] = False,
    tune: Annotated[bool, typer.Option("--tune", help="First find and store the backend's best settings.")] = False,
    operators: Annotated[
        bool, typer.Option("--operators", help="For a model: only each operator's share, which --backend also shows.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Time a layer, or a whole model, in qsdk and its peers: interleaved, and with weights out of cache."""
    sizes = [_numbers("--shape", shape, "4096x4096", count=2) for shape in shapes or ["4096x4096"]]
    row_counts = _numbers("--rows", rows, "1,8,512")
    if model and (graphs or tune):
        raise InvalidValueError("--graphs and --tune work on layers; leave out --model, and give --shape")
    if operators and (plot or not model):
        raise InvalidValueError("--operators goes with --model, and draws no plot")
    if not (model and scheme in MIXES):
        check_options(scheme or "nf4", None, True)
    together = [] if requests == "0" else _numbers("--requests", requests, "1,4,16")
    if plot:
        _check_plot(plot)
    facts = {"backend": select(backend), "rounds": rounds, "environment": environment()}
    if model:
        job = Job(scheme, dtype and dtype_name(parse_dtype(dtype)), backend, prompt_tokens, depth, together)
        others = [] if operators else [MODEL_PEERS[name] for name in _peers(peers, list(MODEL_PEERS))]
        results = bench_model(model, [QSDK, *others], job, 0 if operators else rounds)
        job, timed = results.job, results.timings
        if plot:
            plot_requests(timed, f"{Path(model).name} on {facts['backend']}", get_backend(), plot)
        facts |= {"scheme": job.scheme, "dtype": dtype, "model": model, "prompt_tokens": job.prompt_tokens}
        facts |= {"depth": job.depth, **({"token": results.operators} if results.operators else {})}
        if operators and not results.operators:
            raise InvalidValueError(f"{model} does not run in the engine, so it has no operators to time")
        return _show_model(facts, [dataclasses.asdict(timing) for timing in timed], json)

    scheme, dtype = scheme or "nf4", dtype or "bf16"
    facts |= {"scheme": scheme, "dtype": dtype}
    title = f"{scheme} on {facts['backend']}, {dtype} input" + ", in graphs" * graphs
    device = default_device()
    if graphs and new_graph(device) is None:
        raise InvalidValueError(f"--graphs needs a device whose calls torch can capture, not {device.type}")
    settings = Settings(scheme, parse_dtype(dtype), device, _peers(peers, list(PEERS)), rounds, pool * 10**6, graphs)
    if tune:
        _tune(sizes, settings)
    timings = [t for n, k in track(sizes, "Timing") for t in bench_shape(n, k, row_counts, settings)]
    if plot:
        draw(timings, title, get_backend(), plot)
    if json:
        return print_json(
            {**facts, "pool_mb": pool, "graphs": graphs, "timings": list(map(dataclasses.asdict, timings))}
        )
    print(plain(f"{title}; median microseconds, and in brackets times {get_backend()}'s"))
    for n, k in sizes:
        _print_shape([timing for timing in timings if (timing.n, timing.k) == (n, k)], row_counts)
    return None


def _show_model(facts: dict[str, Any], results: list[dict[str, Any]], json: bool) -> None:
    if json:
        return print_json({**facts, "timings": results})
    weights = f"'s shape with random weights in {facts['scheme']}" if facts["scheme"] else ""
    print(plain(f"{facts['model']}{weights}, on {facts['backend']}"))
    if results:
        _print_speeds(facts, results)
    if token := facts.get("token"):
        _print_operators(token)
    return None


def _print_operators(token: dict[str, Any]) -> None:
    limit = token["gigabytes_per_second"]
    reads = f"reads {limit} GB a second" if limit else "has no bandwidth method"
    print(f"One token after {EARLIER_TOKENS} others takes {token['milliseconds']} ms. The device {reads}.")
    rows = [
        (row["operator"], f"{row['share']:.0%}", row["served"], row["round_trips"], f"{near:.1%}" if near else "-")
        for row in token["operators"]
        for near in [row["of_bandwidth"]]
    ]
    print_table(("operator", "share", "served", "round trips", "of the bandwidth"), rows)
    print(plain(f"Next: {token['next']}."))


def _print_speeds(facts: dict[str, Any], results: list[dict[str, Any]]) -> None:
    print("Speeds are tokens a second.")
    speeds = ("decode", f"after {facts['depth']}", "beside a busy process", f"prefill of {facts['prompt_tokens']}")
    counts, rows = list(results[0]["tokens_per_second_by_requests"]), []
    for row in results:
        library, *figures, together, note = row.values()
        cells = (*figures, *map(together.get, counts))
        rows.append([label(library, get_backend()), *("-" if cell is None else cell for cell in cells), note])
    others = ("second question, share of the time", "first token, s", "peak memory, MB")
    print_table(("library", *speeds, *others, *(f"{n} request{'s' * (n > 1)}" for n in counts), ""), rows)


def _tune(sizes: list[list[int]], settings: Settings) -> None:
    name = get_backend()
    backend = registry().find(name).backend
    if not implements(backend, "tune"):
        raise InvalidValueError(f"the {name} backend has no settings to tune")
    weights = [quantize(random_weight(n, k, settings), settings.scheme) for n, k in sizes]
    try:
        for line in backend.tune(weights, settings.dtype):
            print(plain(line), file=sys.stderr, flush=True)
    except ValueError as error:
        raise InvalidValueError(f"--tune: {error}") from None


def _check_plot(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() not in (".png", ".svg"):
        raise InvalidValueError(f"--plot {path} must end in .png or .svg")
    if not importlib.util.find_spec("matplotlib"):
        raise MissingPackageError("--plot needs matplotlib; install qsdk with its bench extra")


def _numbers(option: str, text: str, example: str, count: int | None = None) -> list[int]:
    parts = re.split("[xX,\u00d7]", text.replace(" ", ""))
    if not all(re.fullmatch("[1-9][0-9]{0,8}", part) for part in parts) or len(parts) != (count or len(parts)):
        raise InvalidValueError(f"{option} {text!r} is not valid; write it like {example}")
    return [int(part) for part in parts]


def _peers(text: str, known: list[str]) -> list[str]:
    names = {"all": known, "none": []}.get(text, [name.strip() for name in text.split(",")])
    for name in names:
        if name not in known:
            raise unknown("peer", name, known)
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
    print_table(
        columns,
        ((label(name, get_backend()), *(cell(name, rows) for rows in row_counts), error(name)) for name in libraries),
    )
    for note in dict.fromkeys(f"{timing.library}: {timing.note}" for timing in timings if timing.note):
        print(plain(note))
    limit, ours = (found[name, min(row_counts)].microseconds for name in (MEMORY_READ, QSDK))
    if limit and ours:
        print(f"At {min(row_counts)} row(s), {get_backend()} has {limit / ours:.0%} of the speed of reading its bytes.")
