"""Turns the arguments of an engine that asks for qsdk into ones that vLLM can start from.

vLLM gets a folder with the dense model's config and its tokenizer. The weights stay where they are, for `loader.py`.
"""

import dataclasses
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import ModelConfig
from vllm.logger import init_logger

import qsdk
from qsdk_vllm import NAME
from qsdk_vllm.releases import UnsupportedError
from qsdk_vllm.settings import Settings

logger = init_logger(f"vllm.{__name__}")

DEFAULT_SCHEME = "nf4"
_OPTIONS = ("quantize", "activations")
_REFUSED = ("cpu_offload_gb", "offload_group_size", "hf_config_path", "quantization_config")
_LOAD_FORMATS = ("auto", "hf", "safetensors", "pt", NAME)
# vLLM's models have these values built in, whatever the config says.
_LATENT = {"rope_interleave": True, "attention_bias": False}
_ASSUMED: dict[str, dict[str, Any]] = {
    "gpt_oss": {"swiglu_limit": 7.0}, "deepseek_v2": _LATENT, "deepseek_v3": _LATENT, "glm4_moe_lite": _LATENT,
}  # fmt: skip
# Up to the larger of these, qsdk's GPU kernels take all the chosen experts in one launch.
_ROUTED_ROWS, _ROWS_AN_EXPERT = 64, 2
_VLLM_LARGEST_GRAPH = 512


def adopt(arguments: Any) -> None:
    folders = Path(envs.VLLM_CACHE_ROOT) / NAME
    if Path(arguments.model).parent == folders:
        return
    settings = _settings(arguments)
    reader = settings.open(arguments.hf_token)
    if "quantize" not in arguments.model_loader_extra_config and not any(t.packed for t in reader.tensors.values()):
        settings = dataclasses.replace(settings, quantize=DEFAULT_SCHEME)
        reader = settings.open(arguments.hf_token)
    rounded = f", and is quantized as it loads ({settings.quantize})" if settings.quantize else ""
    logger.info("qsdk reads %s, which is %s%s", arguments.model, reader.method, rounded)
    arguments.served_model_name = arguments.served_model_name or arguments.model
    if arguments.tokenizer == arguments.model:
        arguments.tokenizer = None
    arguments.model = str(_staged(reader, settings, folders))
    arguments.quantization = arguments.load_format = NAME
    arguments.model_loader_extra_config, arguments.revision = {}, None


def _settings(arguments: Any) -> Settings:
    for name in (name for name in _REFUSED if getattr(arguments, name)):
        raise UnsupportedError(f"--quantization {NAME} cannot be used with --{name.replace('_', '-')}")
    if arguments.load_format not in _LOAD_FORMATS:
        raise UnsupportedError(f"qsdk reads the checkpoint itself; leave out --load-format {arguments.load_format}")
    options = arguments.model_loader_extra_config
    for name in options.keys() - _OPTIONS:
        raise UnsupportedError(f"--model-loader-extra-config has {name!r}, but qsdk takes {' and '.join(_OPTIONS)}")
    activations = options.get("activations", "float")
    qsdk.prepare(torch.nn.Identity(), activations=activations)  # so that a slip in it shows before any worker starts
    path = Path(arguments.model).expanduser()
    checkpoint = str(path.absolute()) if path.exists() else arguments.model
    return Settings(checkpoint, arguments.revision, arguments.download_dir, options.get("quantize"), activations)


def _staged(reader: qsdk.CheckpointReader, settings: Settings, folders: Path) -> Path:
    """The folder is named for its contents, so it is never stale, and engines that start together can share it."""
    folders.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folders, prefix=".") as scratch:
        draft = Path(scratch, "model")
        reader.save_without_weights(draft)
        record = {"quant_method": NAME, "settings": dataclasses.asdict(settings), "formats": _formats(reader)}
        values = json.loads((draft / "config.json").read_bytes()) | {"quantization_config": record}
        _check_assumed(values)
        (draft / "config.json").write_text(json.dumps(values, indent=2), encoding="utf-8")
        folder = folders / _digest(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder


def _check_assumed(config: dict[str, Any]) -> None:
    for name, value in _ASSUMED.get(config["model_type"], {}).items():
        if config.get(name, value) != value:
            raise UnsupportedError(f"this model has {name}={config[name]}, and vLLM would run it with {value}")


def _formats(reader: qsdk.CheckpointReader) -> str:
    """A compiled graph holds each layer's format, and vLLM finds its cached graphs by the config."""
    formats = {name: [repr(weight.format) for weight in tensor.packed] for name, tensor in reader.tensors.items()}
    return hashlib.sha256(json.dumps([qsdk.__version__, formats], sort_keys=True).encode()).hexdigest()


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(file for file in folder.rglob("*") if file.is_file()):
        with file.open("rb") as stream:
            digest.update(bytes(file.relative_to(folder)) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:32]


def limit_graphs(arguments: Any, model_config: object) -> None:
    """With many tokens it pays to sort them by expert. That waits for the device, which no graph may."""
    if not (isinstance(model_config, ModelConfig) and (experts := model_config.get_num_experts())):
        return
    if arguments.enable_expert_parallel:
        experts //= arguments.tensor_parallel_size * arguments.data_parallel_size
    chosen = max(1, model_config.model_arch_config.num_experts_per_token)
    tokens = max(_ROUTED_ROWS, _ROWS_AN_EXPERT * experts) // chosen
    places = arguments, arguments.compilation_config
    is_given = any(place.max_cudagraph_capture_size or place.cudagraph_capture_sizes for place in places)
    if not is_given and tokens < _VLLM_LARGEST_GRAPH:
        arguments.max_cudagraph_capture_size = max(1, tokens)
