"""transformers' private names and unwritten conventions. Importing this does not import it."""

import contextlib
import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from qsdk._compat.torch import with_parameters

LOAD_WEIGHTS = "_load_pretrained_model"
TOKEN_LOOP = "_sample"  # of `generate`, for greedy decoding too
FIT_BIAS = "_adjust_bias"  # to the weight, after each tensor is tied


# With only text, these give the logits of the language model within them.
_DECODER_FUNCTIONS = (
    "apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward",
    "create_causal_mask", "create_sliding_window_causal_mask", "create_recurrent_attention_mask",
    "apply_rotary_pos_emb_interleave", "apply_rotary_emb", "get_llama_4_attn_scale", "l2norm", "causal_conv1d_forward",
    "causal_conv1d_fn", "causal_conv1d_update", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule",
)  # fmt: skip


def decoder_functions(body: Any) -> dict[str, Any]:
    """By name, what a decoder's modules call beside one another."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    source, attention = vars(sys.modules[type(body).__module__]), attention_implementation(body.config)
    functions = {name: source.get(name) for name in _DECODER_FUNCTIONS}
    functions[f"the {attention} attention"] = source["ALL_ATTENTION_FUNCTIONS"].get(attention)
    functions[f"the {attention} mask"] = ALL_MASK_ATTENTION_FUNCTIONS.get(attention)
    return {name: function for name, function in functions.items() if function is not None}


def padding_token(generation_config: Any) -> Tensor | None:
    """Within `generate`, for the rows that have ended."""
    return generation_config._pad_token_tensor


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def is_recording_hook(hook: object) -> bool:
    """One that stays after a call with `output_hidden_states` or the like, and does nothing in other calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


class Initialized:
    """transformers gives no random values to a module or tensor with this mark."""

    _is_hf_initialized = True


class Uninitialized:
    """Takes the mark off again, so that transformers fills the buffers that no file holds."""

    _is_hf_initialized = False


def is_conv1d(module: object) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_library_class(kind: type) -> bool:
    return kind.__module__.startswith(("transformers.models.", "diffusers.models."))


def is_linear_by_another_name(kind: type) -> bool:
    """Its own `forward` is the same function as `nn.Linear`'s."""
    return is_library_class(kind) and kind.__name__ == "FalconLinear"


def layers_needed_dense(module: Any) -> list[nn.Module]:
    """The layers within a module whose weights its own code changes in place, or takes a dtype from."""
    kind = type(module).__name__
    if kind in ("MambaModel", "Mamba2Model", "FalconMambaModel") and module.config.rescale_prenorm_residual:
        return [block.mixer.out_proj for block in module.layers]  # on every load
    if kind == "Gemma3nTextAltUp":
        return [module.prediction_coefs, module.correction_coefs]  # clipped, in training
    if kind == "RwkvModel" and module.config.rescale_every > 0:  # between training and inference
        return [layer for block in module.blocks for layer in (block.attention.output, block.feed_forward.value)]
    # These are asked for `next(parameters()).dtype`, which for a packed layer is that of its codes.
    asked = ["continuous_position_bias_mlp", "time_embedder", "delta_embedder", *["time_embedding"] * ("Wan" in kind)]
    parts = [part for name, part in module.named_children() if name in asked] if is_library_class(type(module)) else []
    return [layer for part in parts for layer in [m for m in part.modules() if isinstance(m, nn.Linear)][:1]]


def unused_in_inference(model: Any, key: str) -> bool:
    """Published files, such as those of wav2vec2-base-960h and TrOCR, leave these out."""
    is_pooler = type(model).__name__ == "VisionEncoderDecoderModel" and key.startswith("encoder.pooler.")
    return is_pooler or key.endswith("masked_spec_embed")


def opens_without_weights(skeleton: Any, layers: Iterable[str]) -> bool:
    """Some classes name a layer's `weight` on every load, which one that compressed-tensors has packed lacks."""
    trial = copy.deepcopy(skeleton)
    for module in trial.modules():
        vars(module).pop("_is_hf_initialized", None)
    for name in layers:
        del trial.get_submodule(name).weight
    try:
        trial.initialize_weights()
    except AttributeError:
        return False
    return True


def strict_float32_patterns(module: object) -> Iterable[str]:
    """Of the parameters that a model keeps in float32 for their precision, and not only for their range."""
    return (name.replace("*", ".*") for name in getattr(module, "_keep_in_fp32_modules_strict", None) or ())


def keep_in_float32(model: Any, dtype: Any) -> None:
    """Gives an empty model's parameters the dtypes that loading will, since a packed layer takes its own from those."""
    patterns = [name.replace("*", ".*") for name in model._get_dtype_plan(dtype)]
    for name, parameter in model.named_parameters(remove_duplicate=False) if patterns else ():
        if parameter.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            parameter.data = parameter.data.float()


class ExpertsLayout(NamedTuple):
    gated: bool
    transposed: bool  # its stacks are [E, K, N]
    interleaved: bool  # the gate's outputs alternate with the others, and do not come first
    routed: bool  # it is told each token's experts, and not handed each expert's tokens
    normed: bool


def experts_layout(module: Any) -> ExpertsLayout | None:
    """None if it holds no experts. These attributes are the contract between experts and any code that runs them."""
    if all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate", "down_proj")):
        interleaved, normed = not module.is_concatenated, getattr(module, "has_post_expert_norm", False)
        return ExpertsLayout(module.has_gate, module.is_transposed, interleaved, True, normed)
    return ExpertsLayout(True, True, False, False, False) if type(module).__name__ == "Llama4TextExperts" else None


def expert_norm(kind: Any, experts: nn.Module, out: Tensor, chosen: Tensor) -> Tensor:
    """`kind` is the dense class, whose code it is."""
    return kind._apply_post_expert_norm(experts, out.flatten(0, -2), chosen.flatten()).view(out.shape)


def experts_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """It differs from model to model, so their own code runs it, on a copy with no weights."""
    emptied = copy.copy(experts)
    emptied.__dict__ = with_parameters(vars(experts), {})
    if not hasattr(experts, "has_gate"):
        return functools.partial(_halves, experts.act_fn)
    return functools.partial(_gate, emptied) if experts.has_gate else emptied.act_fn.forward


def _halves(activation: nn.Module, projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, -1)
    return up * activation(gate)


def _gate(experts: Any, projected: Tensor) -> Tensor:
    return experts._apply_gate(projected)  # the bound method has another name, so it could not be unpickled


def is_causal(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


# Found by comparing a prompt read in parts with one read whole. Mamba's first kind, for one, forgets its state.
_READ_ONLY_WHOLE = ("cpmant", "dory", "openai-gpt", "recurrent_gemma", "xlm")
_RECURRENT_THAT_RESUME = (
    "bamba", "falcon_h1", "granitemoehybrid", "kimi_linear", "lfm2", "lfm2_moe", "mamba2", "nemotron_h", "olmo_hybrid",
    "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text",
)  # fmt: skip


def resumes(model: Any, cache: Any) -> bool:
    """Whether it can go on from this cache with several tokens at once, as if it had read them all together."""
    from transformers.cache_utils import DynamicCache, LinearAttentionCacheLayerMixin

    config = model.config.get_text_config()
    if type(cache) is not DynamicCache or config.model_type in _READ_ONLY_WHOLE:
        return False
    if re.search("'(dynamic|longrope)'", str(getattr(config, "rope_parameters", ""))):  # they go by the whole length
        return False
    recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)
    return not recurrent or config.model_type in _RECURRENT_THAT_RESUME


def context_length(config: Any) -> int:
    """How many tokens a model holds. Recurrent ones state no limit, or a negative one."""
    names = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "max_target_positions")
    limits = (getattr(config.get_text_config(), name, None) for name in names)
    stated = next((limit for limit in limits if isinstance(limit, int) and limit > 0), 2**31)
    return stretched(stated, getattr(config.get_text_config(), "rope_parameters", None) or {})


def stretched(stated: int, rope: Mapping[str, Any]) -> int:
    """The context, given its rope's parameters."""
    if rope.get("rope_type") != "yarn":
        return stated
    # Qwen's users turn YaRN on, and leave the stated length as it was.
    return max(stated, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or stated)))


def extra_files(config: Any) -> Iterable[str]:
    """That a model's class takes weights from, beside the usual ones."""
    return type(config).extra_files


def saves_in_its_own_way(model: Any) -> bool:
    from transformers import PreTrainedModel

    return type(model).save_pretrained is not PreTrainedModel.save_pretrained or bool(extra_files(model.config))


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


def fill(model: nn.Module, folder: object, **options: Any) -> Any:
    """`from_pretrained`, into a model that is already built. It gives transformers' account of the loading.

    Only the code that a model's class adds to that method sees `folder`, from which it may read files of its own.
    """
    from transformers import PreTrainedModel

    kind, accounts = type(model), []

    class Filling(PreTrainedModel):
        def __new__(cls, *args: Any, **leftovers: Any) -> Any:
            inspect.signature(kind.__init__).bind(cls, *args, **leftovers)  # raises for an option that nobody takes
            return model

        @classmethod
        def from_pretrained(cls, _: object, **given: Any) -> nn.Module:
            accounts.append(super().from_pretrained(None, output_loading_info=True, **given)[1])
            return model

    ready: Any = type(kind.__name__, (kind, Filling), {"__module__": kind.__module__})
    ready.from_pretrained(str(folder), **options)
    return accounts[0]


def renaming_rules(model: Any, key_mapping: Any) -> tuple[Callable[..., tuple[str, str | None]], list[Any]]:
    """A function from a file's name and the model's state to its name there and the pattern of a rule; the rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules, prefix = get_model_conversion_mapping(model, key_mapping), model.base_model_prefix
    renames, converts = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    return lambda key, state: rename_source_key(key, renames, converts, prefix, state), rules


def adapter_renamings(model: Any, adapter: str) -> list[Any]:
    """For `load_adapter`, which by itself does not know the name under which peft saves DoRA's magnitudes."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    magnitudes = f"lora_magnitude_vector.{adapter}"
    return [*get_model_conversion_mapping(model), WeightRenaming(f"{magnitudes}$", f"{magnitudes}.weight")]


def converts(rule: Any, key: str) -> bool:
    return hasattr(rule, "operations") and bool(rule._scoped_match(key))


PREFIXES = "qsdk_prefixes"  # of a config: the rules by which the model's first checkpoint gained or lost a prefix


def loading_rules(model: Any) -> list[Any]:
    return getattr(model, "_weight_conversions", None) or []


def note_prefixes(model: Any, rules: Iterable[Any]) -> None:
    """`rules` are those that it was loaded by. Only they tell whether its published names have such a prefix."""
    from transformers.core_model_loading import PrefixChange

    if used := [rule.source_patterns[0] for rule in rules if isinstance(rule, PrefixChange) and rule.was_used()]:
        setattr(model.config, PREFIXES, used)


def save_under_own_names(model: Any) -> None:
    note_prefixes(model, loading_rules(model))
    model._weight_conversions = []


def save_under_published_names(model: Any) -> list[Any]:
    """As if it had just been loaded dense. Gives the rules for saving, in the order in which they apply."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    noted, rules, reverses = vars(model.config).pop(PREFIXES, None) or (), [], []
    for rule in get_model_conversion_mapping(model, add_legacy=False):
        if not isinstance(rule, PrefixChange) or rule.source_patterns[0] in noted:
            with contextlib.suppress(NotImplementedError):  # a few rules serve only for loading
                reverses.append(rule.reverse_transform())
                rules.append(rule)
    model._weight_conversions = rules
    return reverses[::-1]


class SavedNames:
    """What `save_pretrained` does to the names and the tensors of a dense model."""

    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading

        self._model, self._library, rules = model, core_model_loading, save_under_published_names(model)
        self._renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]

    def renamed(self, keys: Iterable[str]) -> dict[str, str]:
        in_order = sorted(keys, key=self._library.dot_natural_key)  # some rules look at the names before
        return {key: self._library.apply_renamings(key, self._renamings) for key in in_order}

    def conversion(self, key: str) -> str | None:
        """If the tensor is merged, split or rearranged: a name that it shares with those that are so with it."""
        name, pattern = self._library.apply_converters(key, self._converters)
        return None if pattern is None else name

    def transposes(self, key: str) -> bool:
        """Whether its published form has only its last two dimensions swapped."""
        pattern = self._library.apply_converters(key, self._converters)[1]
        steps: Any = next((rule.operations for rule in self._converters if pattern in rule.source_patterns), [])
        last = len(self._model.get_parameter(key).shape) - 1 if len(steps) == 1 and hasattr(steps[0], "dim0") else 0
        return last > 0 and {steps[0].dim0, steps[0].dim1} == {last - 1, last} and self.conversion(key) == key

    def converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._library.revert_weight_conversion(self._model, tensors)


def forget_quantization(model: Any) -> None:
    vars(model).pop("_weight_conversions", None)
    vars(model.config).pop("_is_quantized", None)
    if hasattr(model.config, PREFIXES) and hasattr(model, "hf_quantizer"):  # and not a part with the same config
        save_under_published_names(model)


def declared_ties(model: Any) -> dict[str, str]:
    return vars(model).get("_tied_weights_keys") or {}


def declare_ties(model: Any, ties: dict[str, str]) -> None:
    model._tied_weights_keys = ties


def expanded_ties(model: Any) -> dict[str, str]:
    """None for a class that computes its ties. It names whole modules, and they cannot be declared anew."""
    computed = isinstance(getattr(type(model), "_tied_weights_keys", None), property)
    return {} if computed else model.get_expanded_tied_weights_keys()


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
