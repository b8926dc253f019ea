"""transformers' private names and unwritten conventions. Importing this does not import it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from qsdk._compat.torch import with_parameters


class Initialized:
    """transformers gives no random values to a module or tensor with this mark."""

    _is_hf_initialized = True


def is_conv1d(module: object) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_experts(module: object) -> bool:
    """These attributes are the contract between a model's experts and any code that runs them."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate", "down_proj"))


def experts_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """It differs from model to model, so their own code runs it, on a copy with no weights."""
    emptied = copy.copy(experts)
    emptied.__dict__ = with_parameters(vars(experts), {})
    return functools.partial(_gate, emptied) if experts.has_gate else emptied.act_fn.forward


def _gate(experts: Any, projected: Tensor) -> Tensor:
    return experts._apply_gate(projected)  # the bound method has another name, so it could not be unpickled


def decode_infinities(values: dict[str, Any]) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    return PreTrainedConfig._decode_special_floats(values)


@contextlib.contextmanager
def building(model_class: Any, config: Any, options: dict[str, Any]) -> Iterator[None]:
    """Sets things up as `from_pretrained` does to build an empty model. `options` are those that it would be given."""
    from transformers.integrations.hub_kernels import register_kernel_replacements_and_fusions

    for name in {"attn_implementation", "experts_implementation"} & options.keys():
        setattr(config, f"_{name}", options.pop(name))
    if (fusions := options.pop("fusion_config", None)) is not None:
        config.fusion_config = copy.deepcopy(fusions)
    if options.get("use_kernels") and options.get("kernel_config"):
        register_kernel_replacements_and_fusions(model_class, config, options["kernel_config"])
    any_kernel = options.get("allow_all_kernels")
    with contextlib.ExitStack() as stack:
        for context in model_class.get_init_context(config.dtype, True, False, any_kernel, config):
            stack.enter_context(context)
        yield


def fill(model: nn.Module, **options: Any) -> Any:
    """`from_pretrained`, into a model that is already built."""
    kind = type(model)

    def built(*args: Any, **leftovers: Any) -> nn.Module:
        inspect.signature(kind.__init__).bind(*args, **leftovers)  # raises for an option that nobody takes
        return model

    ready: Any = type(kind.__name__, (kind,), {"__new__": built, "__module__": kind.__module__})
    return ready.from_pretrained(None, **options)


def renaming_rules(model: Any) -> tuple[Callable[..., tuple[str, str | None]], list[Any]]:
    """A function from a file's name and the model's state to its name there and the pattern of a rule; the rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renames, converts = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    return lambda key, state: rename_source_key(key, renames, converts, prefix, state), converts


def converts(rule: Any, key: str) -> bool:
    return hasattr(rule, "operations") and bool(rule._scoped_match(key))


def save_under_own_names(model: Any) -> None:
    model._weight_conversions = []


def declare_ties(model: Any, ties: dict[str, str]) -> None:
    model._tied_weights_keys = ties


def ignored_keys(model: Any) -> set[str]:
    """Patterns of tensors that a file may hold to no purpose."""
    return set(model._keys_to_ignore_on_load_unexpected or ())


def ignore_keys(model: Any, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = ignored_keys(model).union(patterns)


class QuantizerHooks:
    """Hands the two methods that transformers calls around loading to `before_loading` and `after_loading`."""

    def _process_model_before_weight_loading(self: Any, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        self.before_loading(model, checkpoint_files)

    def _process_model_after_weight_loading(self: Any, model: Any, **_: Any) -> None:
        self.after_loading(model)
