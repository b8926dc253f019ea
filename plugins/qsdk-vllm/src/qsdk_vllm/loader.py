"""Has the model's own code say where each tensor goes, and then reads this rank's slices."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import replace
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

import qsdk
from qsdk_vllm import NAME
from qsdk_vllm.deferred import Deferred, Source, Target
from qsdk_vllm.experts import PackedExpertsMethod
from qsdk_vllm.linear import PackedLinearMethod
from qsdk_vllm.packing import Projection, pack
from qsdk_vllm.releases import UnsupportedError
from qsdk_vllm.settings import Settings

logger = init_logger(f"vllm.{__name__}")


def method_for(layer: nn.Module) -> PackedLinearMethod | PackedExpertsMethod | None:
    """Embeddings get theirs from the loader, since many models tell them of no quantization."""
    if isinstance(layer, RoutedExperts):
        return PackedExpertsMethod(layer.moe_config)
    return PackedLinearMethod(UnquantizedLinearMethod()) if isinstance(layer, LinearBase) else None


@register_model_loader(NAME)
class QsdkLoader(DefaultModelLoader):
    def load_weights(self, model: Any, model_config: Any) -> None:
        if model_config.quantization != NAME:  # a draft model, which shares the main one's load format
            DefaultModelLoader(replace(self.load_config, load_format="auto")).load_weights(model, model_config)
            return
        if any(isinstance(module, Projection) for module in model.modules()):
            raise UnsupportedError("qsdk cannot load weights into a model that is running; start the engine again")
        settings, decoded = Settings(**model_config.hf_config.quantization_config["settings"]), set[str]()
        _defer_embeddings(model)
        for name, parameter in model.named_parameters():
            if isinstance(parameter, Deferred):
                parameter.whole.name = name
        reader = settings.open(model_config.hf_token, model_config.dtype)
        loaded = model.load_weights(_tensors(reader, decoded))
        self.track_weights_loading(model, loaded)
        _fill(model)
        qsdk.prepare(model, activations=settings.activations)
        _report(model, decoded)


def _tensors(reader: qsdk.CheckpointReader, decoded: set[str]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in sorted(reader.tensors.items()):  # some models expect a module's tensors to come together
        is_matrix = len(tensor.shape) > 1 and tensor.dtype.is_floating_point and all(tensor.shape)
        yield name, Deferred.of(Source(name, tensor, decoded)) if is_matrix else tensor.read()


def _defer_embeddings(model: Any) -> None:
    """Their dense weights are freed before anything was written to them. Tied ones stay tied."""
    holders = defaultdict[Any, list[Any]](list)
    for layer in model.modules():
        for parameter in layer.parameters(recurse=False):
            holders[parameter].append(layer)
    for dense, layers in holders.items():
        if not all(_is_dense_embedding(layer) and layer.weight is dense for layer in layers):
            continue
        for layer in layers:
            sizes = layer.embedding_dim, [len(dense)], layer.embedding_dim, layer.num_embeddings_padded, dense.dtype
            layer.quant_method = PackedLinearMethod(layer.quant_method)
            with dense.device:
                layer.quant_method.create_weights(layer, *sizes, weight_loader=dense.weight_loader)
            layer.weight = layers[0].weight


def _is_dense_embedding(layer: nn.Module) -> bool:
    return isinstance(layer, VocabParallelEmbedding) and type(layer.quant_method) is UnquantizedEmbeddingMethod


def _fill(model: Any) -> None:
    @functools.cache  # tied layers have one target
    def held(target: Target) -> Projection | nn.Parameter:
        if not target.is_filled():
            raise UnsupportedError(f"vLLM's model found no tensor of the checkpoint for some of {target.name}")
        return pack(target) or nn.Parameter(target.dense(), requires_grad=False)

    for layer in list(model.modules()):
        if isinstance(getattr(layer, "quant_method", None), PackedLinearMethod | PackedExpertsMethod):
            layer.quant_method.fill(layer, held)


def _address(weight: qsdk.QuantizedWeight) -> int:
    """Tied layers have the same."""
    return next(iter(weight.tensors.values())).data_ptr()


def _report(model: Any, decoded: set[str]) -> None:
    held = [layer.qweight for layer in model.modules() if hasattr(layer, "qweight")]
    weights = {_address(weight): weight for weight in held}.values()
    size = sum(weight.nbytes for weight in weights) / 2**20
    backends = {qsdk.explain(torch.empty(w.shape[-1], dtype=w.dtype, device=w.device), w).backend for w in weights}
    logger.info("qsdk holds %d packed weights of %.0f MiB, on %s", len(weights), size, " and ".join(sorted(backends)))
    if decoded:
        logger.warning("vLLM's model needs %d packed weights dense, such as %s", len(decoded), min(decoded))
