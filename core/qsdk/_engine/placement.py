"""Which weights stay on the host beside an accelerator."""

from collections.abc import Iterable

import torch

from qsdk._engine.building import Builder
from qsdk._engine.sizing import Options, request_bytes
from qsdk._engine.traits import Config
from qsdk._engine.weights import EMBEDDING, HEAD, Weights
from qsdk._errors import InvalidValueError
from qsdk._memory import free_memory
from qsdk._spec.steps import Attention, FeedForward

USUAL_CONTEXT = 4096  # tokens, that a device must have room for unless the user names a context
_USABLE = 0.9  # of its free memory. The rest is for a pass's own tensors.


def names_on_host(config: Config, weights: Weights, device: torch.device, options: Options, tied: bool) -> set[str]:
    """As the options say. With neither, as few as leave room: the experts go first, since a token reads few of them.

    `weights` may be on any one device, or the meta device.
    """
    built = Builder(config, weights)
    decoder, blocks = built.decoder, built.blocks
    mixtures = {n for n, step in enumerate(decoder.steps) if isinstance(step, FeedForward) and step.routing}
    shares = any(isinstance(step, Attention) and step.shares is not None for step in decoder.steps)
    can_part = not (shares or decoder.layer_inputs)

    def kept(experts: int, whole: int) -> set[str]:
        steps = [names for block in blocks[:experts] for number, names in block.items() if number in mixtures]
        steps += [names for block in blocks[:whole] for names in block.values()]
        return {name for names in steps for name in names} | ({EMBEDDING} if whole else set())

    if (options.cpu_experts, options.cpu_blocks) != (None, None):
        if (names := kept(options.cpu_experts or 0, options.cpu_blocks or 0)) and not can_part:
            raise InvalidValueError("this model's blocks share their keys or inputs, so none can stay on the CPU")
        return names

    def size(names: Iterable[str]) -> int:
        return sum(weights[name].nbytes for name in names)

    length = options.max_model_len or min(USUAL_CONTEXT, config["max_position_embeddings"])
    least = request_bytes(decoder, device, length, options)
    cache = options.kv_cache_memory or 2 * least  # by default it takes half of what is free
    free, count = free_memory(device), len(blocks) * can_part
    for experts, whole in [(n, 0) for n in range(count + 1)] + [(count, n) for n in range(1, count + 1)]:
        names = kept(experts, whole)
        there = weights.keys() - names - ({HEAD} if tied and not whole else set())
        if (needed := int((size(there) + cache) / _USABLE)) <= free:
            return names
    raise torch.OutOfMemoryError(f"the model needs {needed:,} bytes on {device}, which has {free:,} free")
