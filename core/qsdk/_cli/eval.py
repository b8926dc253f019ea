import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import Tensor

from qsdk._bench import quality
from qsdk._checkpoints.reading import open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._cli import options
from qsdk._cli.output import JsonFlag, print_json, print_table
from qsdk._compat.transformers import context_length, is_causal
from qsdk._errors import CheckpointError, InvalidValueError, concerning, plain
from qsdk._files import load_tensor, read_text, save_tensor, temporary_folder
from qsdk._integrations.transformers.building import build_model
from qsdk._integrations.transformers.tokenizer import load_tokenizer, tokenizer_source
from qsdk._loading.pretrained import load_checkpoint
from qsdk._spec.handling import check_activations
from qsdk._spec.weight import empty_weight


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
    gguf_file: Annotated[list[str] | None, typer.Option(help="Which GGUF files of one hub repository to take.")] = None,
    json: JsonFlag = False,
) -> None:
    """Measure models' perplexity, and how far each is from the dense model. They are loaded one at a time."""
    chosen_dtype, content = options.parse_dtype(dtype), read_text(text.expanduser()) if text else quality.default_text()
    check_activations(activations)
    options.select(backend)
    if gguf_file and len(models) > 1:
        raise InvalidValueError("--gguf-file names the files of one repository, so give only that model")
    checkpoints = [(against, open_model(against))] if against else []
    checkpoints += [(f"{models[0]}/{file}", open_model(models[0], gguf_file=file)) for file in gguf_file or ()]
    checkpoints += [(name, open_model(name)) for name in models if not gguf_file]
    context = min(context, tokens, *(_context(name, checkpoint) for name, checkpoint in checkpoints))
    words = _tokenizer(tokenizer, checkpoints)
    samples, rows = quality.windows(content, words, tokens, context), list[dict[str, Any]]()
    with temporary_folder("qsdk-eval-") as folder:
        files = [folder / f"{index}.safetensors" for index in range(len(samples))]  # the dense logits are large
        for name, checkpoint in checkpoints:
            is_dense = against and not rows
            model, _ = load_checkpoint(checkpoint, chosen_dtype, activations=activations)
            logits = quality.predictions(model, samples, f"Measuring model {len(rows) + 1} of {len(checkpoints)}")
            dense = map(load_tensor, files) if against and not is_dense else None
            with concerning(name):
                scores = quality.score(samples, map(_saved, logits, files) if is_dense else logits, dense)
            rows.append(_sizes(name, checkpoint) | {key: asdict(score) for key, score in scores.items()})
            del model, logits
    measured = sum(len(ids) - 1 for ids in samples)
    setting = {"text": str(text or "Python's language reference"), "tokens": measured, "context": context}
    (print_json if json else _print)({**setting, "dtype": dtype, "against": against, "models": rows})


def _saved(logits: Tensor, file: Path) -> Tensor:
    save_tensor(logits, file)
    return logits


def _context(name: str, checkpoint: Checkpoint) -> int:
    model, _ = build_model(checkpoint, checkpoint.dtype)
    if not is_causal(model):
        raise InvalidValueError(f"{name} is a {type(model).__name__}, and eval takes causal language models")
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
    def cells(row: dict[str, Any]) -> list[str]:
        shown = {"perplexity": "{mean:.2f} +- {error:.2f}"}
        shown |= {"kl": "{mean:.4f} +- {error:.4f}", "top1": "{mean:.1%} +- {error:.1%}"} if report["against"] else {}
        sizes = [row["model"], row["format"], f"{row['file_bytes'] / 1e6:.1f}", f"{row['bits_per_weight']:.2f}"]
        return sizes + [form.format(**row[key]) if key in row else "" for key, form in shown.items()]

    columns = ["model", "format", "MB", "bits", "perplexity", *["KL", "same top token"] * bool(report["against"])]
    print_table(columns, map(cells, report["models"]))
    setting = f"{report['tokens']:,} tokens of {report['text']}, {report['context']} at a time, in {report['dtype']}"
    print(plain(f"On {setting}. After +- is one standard error."))
