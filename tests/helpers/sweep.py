"""Compares a quantized model with the dense one of the same values, for every architecture of transformers.

    python tests/helpers/sweep.py results.jsonl [model types]

It takes up where the file ends, and exits with 1 if any model differs or fails in words that are not qsdk's.
"""

import collections
import contextlib
import copy
import functools
import itertools
import json
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

import qsdk
from qsdk import _export
from qsdk._checkpoints.reading import open_model
from qsdk._models.packed import packed_layers
from tiny_models import architectures, floats_in, runnable_parts, tiny_models

# The default choice of layers, and then every layer that can be packed.
OPTIONS = {"default": {"scheme": "int4"}, "all": {"scheme": "nf4", "skip": [], "embeddings": True}}
SAME, TOLERANCE, SECONDS = "same", 1e-3, 600


def dense_twin(dense, packed):
    """Made without `dequantize_model`, which is among the things compared."""
    twin, made = copy.deepcopy(dense), {}
    for name, layer in packed_layers(packed):
        values = qsdk.dequantize(layer.qweight)
        place, leaf = name.rsplit(".", 1) if values.dim() == 3 else (name, "weight")
        owner = twin.get_submodule(place)
        if getattr(owner, "is_transposed", True) if values.dim() == 3 else type(owner).__name__ == "Conv1D":
            values = values.mT
        assert getattr(owner, leaf).shape == values.shape
        setattr(owner, leaf, made.setdefault(layer.format, torch.nn.Parameter(values.contiguous())))
    return twin


def _outputs(parts, model):
    transformers.set_seed(0)  # some models draw even in eval mode
    return [tensor for name, inputs in parts.items() for tensor in floats_in(model.get_submodule(name)(**inputs))]


def _forward(parts, model):
    with torch.no_grad():
        return _outputs(parts, model)


def _generate(parts, model):
    inputs = {name: value for name, value in parts[""].items() if name != "decoder_input_ids"}
    torch.manual_seed(0)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return list(copy.deepcopy(model).generate(**inputs, **options).logits)


def _backward(parts, names, model):
    """The gradients of what both models can train, as one vector: some are zero but for rounding."""
    model = copy.deepcopy(model).train()
    sum(
        out.nan_to_num(0, 0, 0).clamp(-50, 50).square().mean() for out in _outputs(parts, model) if out.numel()
    ).backward()
    gradients = (model.get_parameter(name).grad for name in names)
    return [torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])]


def _reloaded(load, model):
    with tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(model).save_pretrained(folder)
        return copy.deepcopy(load(folder))  # it may have mapped the file


def _converted(job, load, folder):
    _export.write(open_model(folder), out := Path(folder, "converted"), job)
    return load(out)


def _values(parts, model):
    """The outputs, or for a model that nothing runs, its weights."""
    if parts:
        return _forward(parts, model)
    model = qsdk.dequantize_model(copy.deepcopy(model))
    return [parameter for _, parameter in sorted(model.named_parameters(remove_duplicate=False))]


def _difference(got, expected):
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        return "the outputs have other shapes"
    for ours, theirs in zip(got, expected, strict=True):
        usual = theirs.abs() < 1e9  # not a mask's filler
        error = (ours[usual] - theirs[usual]).double().norm() / (theirs[usual].double().norm() + 1e-20)
        if not error < TOLERANCE or (ours[~usual].abs() < 1e9).any():
            return f"a relative error of {error:.2g}"
    return None


def _verdict(ours, theirs):
    """None if the dense model cannot do it either."""
    try:
        expected = theirs()
        if not expected or any(t.isnan().any() for t in expected):
            return None
    except Exception:
        return None
    try:
        difference = _difference(ours(), expected)
    except Exception as error:
        if os.environ.get("QSDK_TRACEBACK"):
            raise
        own = type(error).__module__.startswith("qsdk")
        return f"{'refused' if own else 'FAILED'}: {type(error).__name__}: {str(error)[:300]}"
    return f"DIFFERS: {difference}" if difference else SAME


def _nudged(model):
    model = copy.deepcopy(model)
    for parameter in (parameter for parameter in model.parameters() if parameter.is_floating_point()):
        parameter.data *= 1 + 2e-7 * torch.randn_like(parameter)
    return model


def _compare(dense, parts, options):
    packed = qsdk.quantize_model(copy.deepcopy(dense), quiet=True, **options)
    twin, kind, values = dense_twin(dense, packed), type(dense), functools.partial(_values, parts)
    trained = [name for name, parameter in packed.named_parameters() if parameter.requires_grad]
    config = qsdk.QuantizationConfig(**options)
    quantizing, decoding = (
        _export.Job("qsdk", tokenizer="none", quantize=config),
        _export.Job("dense", tokenizer="none"),
    )
    verdicts = {}
    for name, run in {
        "forward": functools.partial(_forward, parts),
        "generate": functools.partial(_generate, parts),
        "backward": functools.partial(_backward, parts, trained),
    }.items():
        verdicts[name] = _verdict(functools.partial(run, packed), functools.partial(run, twin))
        if str(verdicts[name]).startswith("DIFFERS") and (chaos := _difference(run(_nudged(twin)), run(twin))):
            verdicts[name] = f"unstable: rounding alone gives the dense model {chaos}"
    standard = values(twin)
    verdicts["dequantize"] = _verdict(lambda: values(qsdk.dequantize_model(copy.deepcopy(packed))), lambda: standard)
    if _verdict(lambda: values(dense), lambda: values(_reloaded(kind.from_pretrained, dense))) == SAME:
        for name, load, model in (
            ("load_pretrained", qsdk.load_pretrained, packed),
            ("from_pretrained", kind.from_pretrained, packed),
            ("quantize on load", functools.partial(qsdk.load_pretrained, quantize=config), dense),
            ("convert", functools.partial(_converted, quantizing, qsdk.load_pretrained), dense),
            ("export", functools.partial(_converted, decoding, kind.from_pretrained), packed),
        ):
            verdicts[name] = _verdict(lambda: values(_reloaded(load, model)), lambda: standard)  # noqa: B023
    left = sum(parameter.nbytes for parameter in packed.parameters() if parameter.is_floating_point())
    return verdicts, 1 - left / sum(parameter.nbytes for parameter in dense.parameters())


def check(kind):
    """`packed` is the share of the dense bytes that is packed, when every layer that can be is."""
    dense, parts, result = None, {}, {"type": kind, "built": False, "verdicts": {}}
    with contextlib.suppress(Exception):
        for candidate in itertools.islice(tiny_models(kind), 10):
            found = runnable_parts(candidate)
            if dense is None or ("" in found, bool(found)) > ("" in parts, bool(parts)):
                dense, parts = candidate, found
            if "" in parts:
                break
    if dense is None:
        return result
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for label, options in OPTIONS.items():
            verdicts, result["packed"] = _compare(dense, parts, options)
            result["verdicts"] |= {f"{name}, {label}": verdict for name, verdict in verdicts.items() if verdict}
    warned = any("must stay dense" in str(warning.message) for warning in caught)
    return result | {"built": True, "runs": list(parts), "warned": warned}


def faults(result):
    return {name: verdict for name, verdict in result["verdicts"].items() if verdict.startswith(("DIFFERS", "FAILED"))}


def _failure(kind, cause):
    return {"type": kind, "built": True, "verdicts": {"quantize": f"FAILED: {cause:.300}"}}


def _write(file, result):
    with file.open("a") as stream:
        print(json.dumps(result), file=stream)


def _check_into(file, kind):
    signal.alarm(SECONDS)
    try:
        _write(file, check(kind))
    except Exception as error:
        if os.environ.get("QSDK_TRACEBACK"):
            raise
        _write(file, _failure(kind, repr(error)))


def _read(file):
    return {(result := json.loads(line))["type"]: result for line in file.read_text().splitlines()}


def _summarize(results):
    built = [result for result in results.values() if result["built"]]
    run = [result for result in built if result.get("runs")]
    print(f"{len(results)} model types, {len(built)} built, {len(run)} run, {sum('' in r['runs'] for r in run)} whole")
    pairs = [(name.partition(",")[0], r["type"], verdict) for r in built for name, verdict in r["verdicts"].items()]
    for name, count in collections.Counter(name for name, _ in {pair[:2] for pair in pairs}).items():
        print(f"{name}: {count} compared")
    for name, kind, verdict in dict.fromkeys(pair for pair in pairs if pair[2] != SAME):
        print(f"{kind}: {name}: {verdict}")
    for result in (result for result in built if result.get("packed", 1) < 0.5):
        print(f"{result['type']}: {result['packed']:.0%} packed{'' if result['warned'] else ', with no warning'}")


def main(file, *kinds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    (file := Path(file)).touch()
    check("t5")  # so that each process starts with everything imported
    waiting = iter(kinds or sorted(architectures().keys() - _read(file).keys()))
    running = {}
    while True:  # a process each, since a config that did not shrink may take all the memory or time
        for kind in itertools.islice(waiting, len(os.sched_getaffinity(0)) - len(running)):
            (process := multiprocessing.get_context("fork").Process(target=_check_into, args=(file, kind))).start()
            running[process.sentinel] = process, kind
        if not running:
            break
        for process, kind in map(running.pop, multiprocessing.connection.wait(list(running))):
            process.join()
            if process.exitcode:
                _write(file, _failure(kind, f"the process ended with {process.exitcode}"))
    _summarize(results := _read(file))
    sys.exit(any(map(faults, results.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
