"""What each file in a model's folder is: a weight, a setting, the tokenizer, or someone's own."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from qsdk._checkpoints.files import ADAPTER_CONFIG, BASE_RECORD, BASE_WEIGHTS, SIDE_CONFIGS, weights_in
from qsdk._checkpoints.hub import download_all_but
from qsdk._checkpoints.stored import read_json
from qsdk._errors import QsdkError

VOCABULARY_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tokenizer.model.v*", "vocab.json", "vocab.txt",
    "spiece.model", "spm.model", "sentencepiece*.model", "source.spm", "target.spm", "*.tiktoken", "tiktoken.model",
    "tekken.json",
)  # fmt: skip
TOKENIZER_FILES = (
    *VOCABULARY_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json", "normalizer.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", BASE_RECORD, BASE_WEIGHTS)
# What processors and sentence-transformers read.
_PIPELINE_FILES = (
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json", "spk_dict.pt",
    "audio_tokenizer_config.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip
# These say how the weights beside them are stored.
_QUANTIZATION_FILES = (*SIDE_CONFIGS, "hf_quant_config.json")
_MODEL_FILES = (
    "config.json", "generation_config.json", *_QUANTIZATION_FILES, *ADAPTER_FILES,
    "consolidated*.safetensors*", "params.json", "tf_model*.h5*", "flax_model*.msgpack*",
)  # fmt: skip
# The same weights for other runtimes, a trainer's state, and what is hidden.
_LEFT_BEHIND = (
    "*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.mlpackage/*", "*.nemo",
    "*.pth", "*.ckpt", "onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*",
    "checkpoint-[0-9]*/*", "optimizer.pt", "scheduler.pt", "scaler.pt", ".*", "*/.*",
)  # fmt: skip
_WEIGHTS = re.compile(r"[^/]+\.(safetensors|bin)(\.index(\.\w+)?\.json)?")
_LAYOUT = re.compile(r"-\d{5}-of-\d{5}|\.(safetensors|bin|index|json)\b")
_USUAL_STEMS = re.compile(r"(model|pytorch_model)(\.\w+)?")


def is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def named(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """By their names within the folder."""
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if not file.is_dir())
    return {file.relative_to(folder).as_posix(): file for file in files}


def companions(place: Path, weights: Collection[Path], destination: Path) -> dict[str, Path]:
    """All that a converted model takes along from this folder. A lone file may lie anywhere, so it takes less."""
    if not place.is_dir():
        return named(place.parent, (*TOKENIZER_FILES, *_PIPELINE_FILES, "LICENSE*", "NOTICE*"))
    largest = max((file.stat().st_size for file in weights), default=0)

    def is_weight(name: str, file: Path) -> bool:
        is_copy = file.parent == place and file.suffix == ".pt" and 0 < largest < 2 * file.stat().st_size
        return file in weights or bool(_WEIGHTS.fullmatch(name)) or (is_copy and name not in _PIPELINE_FILES)

    files = {file.relative_to(place).as_posix(): file for file in _files_in(place, destination)}
    kept = {name: file for name, file in files.items() if not is_among(name, (*_MODEL_FILES, *_LEFT_BEHIND))}
    return {name: file for name, file in kept.items() if not is_weight(name, file)}


def download_companions(repository: str, subfolder: str = "", **options: object) -> Path:
    return download_all_but(repository, subfolder, _LEFT_BEHIND, options)


def _files_in(folder: Path, destination: Path) -> Iterator[Path]:
    """With those of its subfolders, unless one is another save of the same model."""
    kind = _model_type(folder)

    def is_a_part(inner: Path) -> bool:
        is_save = (inner / ADAPTER_CONFIG).exists() or (kind is not None and _model_type(inner) == kind)
        return not (inner.name.startswith(".") or is_save or inner.resolve() == destination.resolve())

    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = (name for name in sorted(subfolders) if is_a_part(Path(parent, name)))
        files = (Path(parent, name) for name in sorted(names))
        yield from (file for file in files if file.is_file() or file.is_symlink())


def _model_type(folder: Path) -> object:
    with contextlib.suppress(QsdkError):
        return read_json(folder / "config.json").get("model_type")
    return None


def outdated(folder: Path, written: Collection[str], whole: bool = False) -> list[Path]:
    """The files of an earlier save, which a loader would read with those that are written now.

    With `whole` all of the earlier model goes: every set of its weights, its adapter, tokenizer and processor.
    """
    weights = [file for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name) and not file.is_dir()]
    if not whole:
        sets = {_set_of(name) for name in written if _WEIGHTS.fullmatch(name)}
        settings: tuple[str, ...] = _QUANTIZATION_FILES if "config.json" in written else ()
        settings += (BASE_RECORD, BASE_WEIGHTS) if ADAPTER_CONFIG in written else ()
        return [*(file for file in weights if _set_of(file.name) in sets), *named(folder, settings).values()]
    usual = [file for file in weights if _USUAL_STEMS.fullmatch(_set_of(file.name)[0])]
    known = named(folder, (*_MODEL_FILES, *TOKENIZER_FILES, *_PIPELINE_FILES))
    return [*usual, *known.values(), *_described_files(folder)]


def _set_of(name: str) -> tuple[str, bool]:
    """What a single file, its shards and their index have in common."""
    return _LAYOUT.sub("", name), ".bin" in name


def _described_files(folder: Path) -> Iterator[Path]:
    """Weights under an unusual name, and the modules of sentence-transformers."""
    with contextlib.suppress(QsdkError):
        if (folder / "config.json").exists() and len(found := weights_in(folder)) == 1 and found[0].suffix != ".gguf":
            yield from found
    if (folder / "modules.json").exists():
        files = ("config.json", "model.safetensors", "pytorch_model.bin")
        yield from named(folder, (f"[0-9]_*/{name}" for name in files)).values()
