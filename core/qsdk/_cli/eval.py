import gc
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from qsdk._bench import cached, quality, vectors
from qsdk._checkpoints.pooling import Pooling, read_pooling
from qsdk._checkpoints.reading import open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._cli import options
from qsdk._cli.output import JsonFlag, print_json, print_table
from qsdk._compat.transformers import context_length, is_causal
from qsdk._errors import CheckpointError, InvalidValueError, concerning, plain, unknown
from qsdk._export.streamed import streamed
from qsdk._files import load_tensor, read_text, save_tensor, temporary_folder
from qsdk._integrations.transformers.building import build_model
from qsdk._integrations.transformers.tokenizer import load_tokenizer, tokenizer_source
from qsdk._llm.embedding import Embedder
from qsdk._loading.pretrained import load_checkpoint
from qsdk._spec.decoder import CACHE_DTYPES
from qsdk._spec.format import dtype_name
from qsdk._spec.handling import check_activations
from qsdk._spec.weight import empty_weight

DEFAULT_TEXT = "Python's language reference"
_CACHE = "Run on qsdk's engine, with a cache of int8, float16, bfloat16 or float32. [default: no cache]"
_COLUMNS = {
    "perplexity": ("perplexity", "{mean:.2f} +- {error:.2f}"),
    "kl": ("KL", "{mean:.4f} +- {error:.4f}"),
    "top1": ("same top token", "{mean:.1%} +- {error:.1%}"),
    "cosine": ("cosine", "{mean:.5f} +- {error:.5f}"),
    "neighbours": ("same neighbours", "{mean:.1%} +- {error:.1%}"),
}
Models = list[tuple[str, Checkpoint]]
Scores = dict[str, quality.Estimate]


@dataclass(frozen=True)
class Setting:
    """The dense model is the measure, so it runs with neither these activations nor this cache."""

    dtype: torch.dtype = torch.float32
    activations: str = "float"
    cache_dtype: torch.dtype | None = None
    streams_dense: bool = False  # it is then read again for each window, a block at a time


def eval(
    models: Annotated[list[str], typer.Argument(help="Folders, .gguf or .pt files, or hub ids.")],
    against: Annotated[str | None, typer.Option(help="The dense model, for KL divergence and agreement.")] = None,
    text: Annotated[Path | None, typer.Option(help="A text file. [default: Python's language reference]")] = None,
    tokens: Annotated[int, typer.Option(min=32, help="About how many tokens to measure on.")] = 4096,
    context: Annotated[int, typer.Option(min=8, help="How many of them a model reads at once.")] = 512,
    tokenizer: Annotated[str | None, typer.Option(help="Where the tokenizer is, if not with the models.")] = None,
    backend: options.BackendOption = None,
    dtype: Annotated[str, typer.Option(help="bf16, fp16 or fp32. The first two add errors of their own.")] = "fp32",
    activations: Annotated[str, typer.Option(help="int8 is faster on long prompts. exact rounds nothing.")] = "float",
    kv_cache_dtype: Annotated[str | None, typer.Option(help=_CACHE)] = None,
    gguf_file: Annotated[list[str] | None, typer.Option(help="Which GGUF files of one hub repository to take.")] = None,
    json: JsonFlag = False,
) -> None:
    """Measure how far language or embedding models are from the dense model. They are loaded one at a time."""
    caches = {dtype_name(each): each for each in CACHE_DTYPES}
    if kv_cache_dtype is not None and kv_cache_dtype not in caches:
        raise unknown("kv_cache_dtype", kv_cache_dtype, caches)
    setting = Setting(options.parse_dtype(dtype), activations, caches.get(kv_cache_dtype or ""))
    content = read_text(text.expanduser()) if text else quality.default_text()
    check_activations(activations)
    options.select(backend)
    if gguf_file and len(models) > 1:
        raise InvalidValueError("--gguf-file names the files of one repository, so give only that model")
    checkpoints = [(against, open_model(against))] if against else []
    checkpoints += [(f"{models[0]}/{file}", open_model(models[0], gguf_file=file)) for file in gguf_file or ()]
    checkpoints += [(name, open_model(name)) for name in models if not gguf_file]
    measure = _of_embeddings if _pooling(checkpoints[0][1]) else of_predictions
    amount, scores = measure(checkpoints, bool(against), content, tokens, context, tokenizer, setting)
    rows = [
        _sizes(*model) | {key: asdict(score) for key, score in own.items()}
        for model, own in zip(checkpoints, scores, strict=True)
    ]
    report = {"text": str(text or DEFAULT_TEXT), **amount, "dtype": dtype, "activations": activations}
    (print_json if json else _print)({**report, "kv_cache_dtype": kv_cache_dtype, "against": against, "models": rows})


def of_predictions(
    models: Models, has_dense: bool, text: str, tokens: int, context: int, tokenizer: str | None, setting: Setting
) -> tuple[dict[str, int], list[Scores]]:
    """How much was measured, and each model's scores. The dense model, if there is one, is the first."""
    context = min(context, tokens, *(_context(name, checkpoint) for name, checkpoint in models))
    samples, found = quality.windows(text, _tokenizer(tokenizer, models), tokens, context), list[Scores]()
    with temporary_folder("qsdk-eval-") as folder:
        files = [folder / f"{index}.safetensors" for index in range(len(samples))]  # the dense logits are large
        for name, checkpoint in models:
            is_dense, progress = has_dense and not found, f"Measuring model {len(found) + 1} of {len(models)}"
            model = _load(checkpoint, setting, is_dense)
            if setting.cache_dtype and not is_dense:
                logits = cached.predictions(model, samples, setting.cache_dtype, progress)
            else:
                logits = quality.predictions(model, samples, progress)
            dense = map(load_tensor, files) if has_dense and not is_dense else None
            with concerning(name):
                found.append(quality.score(samples, map(_saved, logits, files) if is_dense else logits, dense))
            del model, logits
            gc.collect()
    return {"tokens": sum(len(ids) - 1 for ids in samples), "context": context}, found


def _of_embeddings(
    models: Models, has_dense: bool, text: str, tokens: int, context: int, tokenizer: str | None, setting: Setting
) -> tuple[dict[str, int], list[Scores]]:
    if not has_dense:
        raise InvalidValueError(f"{models[0][0]} is an embedding model, which is judged beside another; pass --against")
    if setting.cache_dtype:
        raise InvalidValueError("an embedding model has no cache; leave out --kv-cache-dtype")
    words, found, texts = _tokenizer(tokenizer, models), list[Tensor](), list[str]()
    for name, checkpoint in models:
        with concerning(name):
            pooling = _pooling(checkpoint) or _pooling(models[0][1])
            assert pooling
            embedder = Embedder(_load(checkpoint, setting, not found), words, pooling, None)
            texts = texts or vectors.passages(text, tokens, min(context, embedder.context - len(pooling.prompt)))
            found.append(vectors.vectors(embedder, texts))
            del embedder
    scores = []
    for (name, _), own in zip(models[1:], found[1:], strict=True):
        with concerning(name):
            scores.append(vectors.score(own, found[0]))
    return {"passages": len(texts)}, [{}, *scores]


def _pooling(checkpoint: Checkpoint) -> Pooling | None:
    return None if checkpoint.is_gguf else read_pooling(checkpoint.files[0].parent)


def _load(checkpoint: Checkpoint, setting: Setting, is_dense: bool) -> Any:
    if is_dense and setting.streams_dense and (model := streamed(checkpoint, setting.dtype)) is not None:
        return model
    activations = "float" if is_dense and setting.activations == "int8" else setting.activations
    return load_checkpoint(checkpoint, setting.dtype, activations=activations)[0]


def _saved(logits: Tensor, file: Path) -> Tensor:
    save_tensor(logits, file)
    return logits


def _context(name: str, checkpoint: Checkpoint) -> int:
    model, _ = build_model(checkpoint, checkpoint.dtype)
    if not is_causal(model):
        raise InvalidValueError(
            f"{name} is a {type(model).__name__}, and eval takes causal language models and embedding models"
        )
    return context_length(model.config)


def _tokenizer(named: str | None, checkpoints: list[tuple[str, Checkpoint]]) -> Any:
    """One for all. A model that means other words by its ids would get figures that look real."""
    if named:
        return load_tokenizer(named)
    found, problems = {}, []
    for name, checkpoint in checkpoints:
        try:
            found[name] = load_tokenizer(tokenizer_source(checkpoint))
        except CheckpointError as problem:
            problems.append(problem)
    if not found:
        raise problems[0]
    (first, words), *others = found.items()
    for name, other in others:
        ids = list(range(min(words.vocab_size, other.vocab_size)))
        pairs = zip(words.convert_ids_to_tokens(ids), other.convert_ids_to_tokens(ids), strict=True)
        if sum(ours != theirs for ours, theirs in pairs) > len(ids) // 100:  # converters rename a few
            raise InvalidValueError(f"{name} and {first} have different vocabularies; measure them apart")
    return words


def _sizes(name: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """The bits are those of the packed weights, as `inspect` counts them, or of all if none is packed."""
    weights = [empty_weight(layer.format, checkpoint.dtype, "meta") for layer in checkpoint.layers.values()]
    counted: list[Any] = weights or [*checkpoint.dense.values()]
    bits = 8 * sum(weight.nbytes for weight in counted) / sum(math.prod(weight.shape) for weight in counted)
    sizes = {"file_bytes": checkpoint.file_bytes, "bits_per_weight": round(bits, 3)}
    return {"model": name, "format": checkpoint.method, **sizes}


def _print(report: dict[str, Any]) -> None:
    shown = {key: column for key, column in _COLUMNS.items() if any(key in row for row in report["models"])}

    def cells(row: dict[str, Any]) -> list[str]:
        sizes = [row["model"], row["format"], f"{row['file_bytes'] / 1e6:.1f}", f"{row['bits_per_weight']:.2f}"]
        return sizes + [form.format(**row[key]) if key in row else "" for key, (_, form) in shown.items()]

    print_table(
        ["model", "format", "MB", "bits", *(title for title, _ in shown.values())], map(cells, report["models"])
    )
    if "passages" in report:
        setting = f"{report['passages']:,} passages of {report['text']}, in {report['dtype']}"
    else:
        setting = (
            f"{report['tokens']:,} tokens of {report['text']}, {report['context']} at a time, in {report['dtype']}"
        )
    if report["activations"] == "int8":
        setting += ", with int8 activations"
    if report["kv_cache_dtype"]:
        setting += f", with a cache of {report['kv_cache_dtype']}"
    print(plain(f"On {setting}. After +- is one standard error."))
