"""AutoRound, which packs as GPTQ or AWQ does, with settings that may differ by layer."""

import dataclasses
import fnmatch
import functools

from qsdk._checkpoints.layer import StoredLayer
from qsdk._checkpoints.readers import awq, gptq
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import ACTIVATIONS, Source

SUFFIXES = ("qweight", "qzeros")
_PACKINGS = {"auto_round:auto_gptq": gptq, "auto_round:auto_awq": awq}


def read_layer(source: Source, name: str) -> StoredLayer:
    settings = source.settings
    packing = _PACKINGS[settings.word("packing_format", among=_PACKINGS)]
    own = settings.entry("extra_config", name)
    if not own.raw:
        matches = (key for key, pattern in _patterns(settings) if fnmatch.fnmatchcase(name, pattern))
        own = settings.entry("extra_config", next(matches, name))
    keys = ("bits", "group_size", "sym", "data_type", "act_bits")
    merged = Settings(
        {key: own.get(key, default=settings.get(key)) for key in keys}, (own if own.raw else settings).where
    )
    merged.word("data_type", among=("int",), default="int")
    if merged.integer("act_bits", default=16) < 16:
        source.left_as_floats.add(ACTIVATIONS)
    return packing.read_layer(dataclasses.replace(source, settings=merged), name)


@functools.lru_cache(maxsize=1)
def _patterns(settings: Settings) -> list[tuple[str, str]]:
    """Only `.*` is understood, since a regular expression could take any time. Writers also list what one matched."""
    keys = (key for key in settings.section("extra_config").raw if ".*" in key)
    return [(key, "*" + key.replace(".*", "*").replace("\\.", ".") + "*") for key in keys]
