"""Makes the plan for quantizing a dense model: which weights, and why not each of the others."""

import dataclasses
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from qsdk._compat.torch import own_parameters
from qsdk._compat.transformers import experts_layout, is_conv1d, layers_needed_dense, strict_float32_patterns
from qsdk._errors import InvalidValueError, warn
from qsdk._models.config import BUDGETED, LoosePattern, QuantizationConfig, TransformersPattern
from qsdk._models.mixing import mix_named, place_of
from qsdk._models.obstacles import ALREADY, WRITTEN, expert_sizes, experts_obstacle, obstacle
from qsdk._models.plan import Plan, Recipe, Step
from qsdk._spec.format import dtype_name
from qsdk._spec.mixes import EMBEDDING
from qsdk._spec.schemes import GGML_SCHEMES, scheme_format
from qsdk.nn._experts import QuantizedExperts, QuantizedStack
from qsdk.nn._subclasses import has_own_forward

_HEADS = ("lm_head", "embed_out", "head", "output")
_TASK_HEADS = ("score", "classifier", "pre_classifier", "classification_head", "qa_outputs")
_OTHER_TABLE = "not the token embedding"
NOTABLE_SHARE = 0.1  # of a model's bytes


def plan_quantizing(model: nn.Module, config: QuantizationConfig, activations: str = "float") -> Plan:
    chooser = _Chooser(model, config)
    steps: dict[object, Step] = {}
    skipped: dict[str, str] = {}
    obstructed: dict[Tensor, str] = {}  # dense through no choice of the user's or of ours

    def add_step(layers: list[str], dense: Tensor, transposed: bool) -> None:
        *experts, n, k = (dense.mT if transposed else dense).shape
        own = chooser.own_configs.get(id(dense))
        own = config if own is None or own is BUDGETED else own
        scheme = chooser.scheme(own.scheme, layers[0], dense, for_model=own is config)
        format = scheme_format((n, k), scheme, own.group_size, own.symmetric)
        format = dataclasses.replace(format, experts=sum(experts), activations=activations)
        sharers = earlier.layers if (earlier := steps.get((id(dense), transposed))) else ()
        recipe = Recipe(scheme, own.group_size, own.symmetric, dtype_name(dense.dtype))
        step = Step((*sharers, *layers), format, dense.dtype, transposed=transposed, recipe=recipe)
        steps[id(dense), transposed] = dataclasses.replace(step, pinned=own is not config)

    # Embeddings go first, because a tied head follows its embedding.
    for module, names in sorted(chooser.names.items(), key=lambda pair: not isinstance(pair[0], nn.Embedding)):
        layout = experts_layout(module)
        if isinstance(module, QuantizedStack | QuantizedExperts):
            skipped.update(dict.fromkeys(names, ALREADY))
        elif not (layout or isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)):
            for leaf, parameter in _matrices(module):
                why = f"a {parameter.dim()}-D parameter of {type(module).__name__}, not a linear layer"
                skipped[f"{names[0]}.{leaf}".lstrip(".")] = why
                obstructed.update({} if chooser.named_by_skip(module, leaf) else {parameter: why})
        elif reason := (blocked := chooser.obstacle(module)) or chooser.choice(module):
            skipped.update(dict.fromkeys(names, reason))
            if reason == _OTHER_TABLE or (blocked and blocked != ALREADY and not chooser.choice(module)):
                obstructed.update((parameter, reason) for _, parameter in _matrices(module))
        elif layout:
            for leaf in expert_sizes(module):
                add_step([f"{n}.{leaf}" for n in names], getattr(module, leaf), layout.transposed)
        else:
            if isinstance(module, nn.Embedding):
                chooser.packed_tables.add(id(module.weight))
            add_step(names, module.weight, is_conv1d(module))
    plan = Plan(tuple(steps.values()), skipped)
    chooser.warn_of_head(plan)
    _warn_of_dense_share(model, obstructed)
    return plan


class _Chooser:
    """Each reason is for leaving a layer dense, and None means that there is none."""

    def __init__(self, model: nn.Module, config: QuantizationConfig) -> None:
        self.model, self.skip, self.embeddings = model, config.skip, config.embeddings
        self.names: dict[Any, list[str]] = defaultdict(list)  # a module may be registered in several places
        for name, module in model.named_modules(remove_duplicate=False):
            self.names[module].append(name)
        for pattern in self.skip or ():
            if not (isinstance(pattern, LoosePattern) or matches_any(model, pattern)):
                raise InvalidValueError(f"skip names {pattern!r}, but the model has no such module")
        self.tokens, self.head = _ask(model, "get_input_embeddings"), _ask(model, "get_output_embeddings")
        weights = (own_parameters(module).get("weight") for module in self.names if isinstance(module, nn.Embedding))
        self.tables, self.packed_tables = {id(weight) for weight in weights if weight is not None}, set[int]()
        self.written = {layer for module in self.names for layer in layers_needed_dense(module)}
        self.precise = {pattern for module in self.names for pattern in strict_float32_patterns(module)}
        self.own_configs: dict[int, QuantizationConfig | None] = {}  # by weight, so tied layers agree
        for pattern, own in (config.layers or {}).items():
            named = [p for name, p in model.named_parameters(remove_duplicate=False) if _matches(name, pattern)]
            if not named:
                raise InvalidValueError(f"layers names {pattern!r}, but the model has no such module")
            self.own_configs = dict.fromkeys(map(id, named), own) | self.own_configs

    def scheme(self, name: str, layer: str, dense: Tensor, for_model: bool) -> str:
        """Some names are both a type of ggml's and a mix. For a whole model they mean the mix, as in llama.cpp."""
        if not (mix := mix_named(name)) or (name in GGML_SCHEMES and not for_model):
            return name
        if dense is getattr(self.head, "weight", None):
            return mix.head
        return mix.type_at(place_of(self.model, layer, EMBEDDING if id(dense) in self.tables else None))

    def obstacle(self, module: nn.Module) -> str | None:
        if experts_layout(module):
            return experts_obstacle(module)
        return obstacle(module, self.names[module][0]) or (WRITTEN if module in self.written else None)

    def choice(self, module: nn.Module) -> str | None:
        experts = experts_layout(module)
        if named := [self.own_configs[id(p)] for _, p in _matrices(module) if id(p) in self.own_configs]:
            return None if all(named) else "named by layers"
        if pattern := self.named_by_skip(module, *(own_parameters(module) if experts else ())):
            return f"named by skip ({pattern})"
        if isinstance(module, nn.Embedding):
            return self._embedding_choice(module)
        if self.skip is not None or experts or id(own_parameters(module).get("weight")) in self.packed_tables:
            return None  # a dense head would keep the very matrix that the embedding just gave up
        return f"{role}; pass skip=[] to quantize it" if (role := self._role(module)) else None

    def named_by_skip(self, module: nn.Module, *leaves: str) -> str | None:
        known = [*self.names[module], *(f"{name}.{leaf}" for name in self.names[module] for leaf in leaves)]
        return next((pattern for pattern in self.skip or () for name in known if _matches(name, pattern)), None)

    def warn_of_head(self, plan: Plan) -> None:
        for step in (step for step in plan.steps if self.skip and not step.format.experts):
            layer = self.model.get_submodule(name := step.layers[0])
            if (
                not isinstance(layer, nn.Embedding)
                and id(layer.weight) not in self.own_configs
                and (role := self._role(layer))
            ):
                return warn(f"a skip list replaces the default one, so {name} ({role}) is quantized unless you add it")
        return None

    def _embedding_choice(self, module: nn.Embedding) -> str | None:
        if not self.embeddings:
            return "an embedding; pass embeddings=True to quantize it"
        if self.tokens is None:
            return "it may read its whole table" if has_own_forward(module) else None
        shares_tokens = module is self.tokens or getattr(self.tokens, "weight", None) is module.weight
        for_layers = module is _ask(self.model, "get_per_layer_input_embeddings")  # half of a small Gemma 4
        return None if shares_tokens or for_layers else _OTHER_TABLE

    def _role(self, module: nn.Module) -> str | None:
        """If it is one that the default leaves dense."""
        name, knows_ends = self.names[module][0], self.head or self.tokens
        in_task_head = hasattr(self.model, "base_model_prefix") and name.partition(".")[0] in _TASK_HEADS
        named_head = name in ((*_HEADS, *_TASK_HEADS) if knows_ends else _HEADS[:2])
        if module is self.head or named_head or in_task_head or id(own_parameters(module).get("weight")) in self.tables:
            return "the output head"
        parent, _, leaf = name.rpartition(".")
        beside_experts = hasattr(self.model.get_submodule(parent), "experts")
        if "router" in name.split(".")[-2:] or (beside_experts and leaf.endswith("gate")):
            return "an expert router"
        if any(re.search(pattern, f"{name}.weight") for pattern in self.precise):
            return "a layer that the model keeps in float32"
        return None


def _matrices(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    own = module.named_parameters(recurse=False)
    return ((name, p) for name, p in own if not isinstance(p, nn.UninitializedParameter) and p.dim() >= 2)


def _warn_of_dense_share(model: nn.Module, obstructed: dict[Tensor, str]) -> None:
    made = (p for p in model.parameters() if not isinstance(p, nn.UninitializedParameter))
    share = sum(parameter.nbytes for parameter in obstructed) / max(1, sum(parameter.nbytes for parameter in made))
    if share > NOTABLE_SHARE:
        largest = max(obstructed, key=lambda parameter: parameter.nbytes)
        name = next(name for name, parameter in model.named_parameters() if parameter is largest)
        warn(f"{share:.0%} of the model's bytes must stay dense, such as {name}: {obstructed[largest]}")


def output_head(model: nn.Module) -> str | None:
    """Its name, if the model has one that could be packed."""
    head = _ask(model, "get_output_embeddings")
    packable = isinstance(head, nn.Linear) and not obstacle(head)
    return next((name for name, module in model.named_modules() if packable and module is head), None)


def _ask(model: nn.Module, method: str) -> nn.Module | None:
    try:
        return getattr(model, method, lambda: None)()
    except (NotImplementedError, AttributeError):  # a model with no such end may say so either way
        return None


def matches_any(model: nn.Module, pattern: str) -> bool:
    named = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    return any(_matches(name, pattern) for name, _ in named)


def _matches(name: str, pattern: str) -> bool:
    """A pattern names whole dotted parts: `mlp` takes `layers.0.mlp.up_proj`, and `layers.1` not `layers.10`."""
    if isinstance(pattern, TransformersPattern) and (name.endswith(pattern) or re.match(rf"(?:{pattern})(\.|$)", name)):
        return True
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
