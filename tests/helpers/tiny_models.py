"""A tiny random model of any of transformers' architectures, and inputs that it takes."""

import contextlib
import copy
import functools
import inspect
import itertools
import re

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

VOCABULARY, TOKENS, MOST_WEIGHTS = 320, 8, 20_000_000
_TASKS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
_DEPTH = r"(.*_)?(layers|n_layer|depth|num_blocks|n_blocks|layers_per_stack)"
_HEAD = r"(.*_)?(head_dim|head_size|d_kv|d_head|kv_channels|rotary_dim)"
# The most that a setting may be, by its name. The last match counts.
_SIZES = {
    _DEPTH: 2,
    r"(.*_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab": VOCABULARY,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|n_inner|dff|d_inner|mlp_dim|feedforward)": 96,
    r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|attn_layer_offset|(mamba_)?n_?groups": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions|codebook_size": 512,
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_size|lora_rank|lru_width)|dim": 64,
    r"(.*_)?(projection_dim|proj_dim|attention_dim|input_dim|output_dim|upsample_groups|feature_size)": 64,
    r"hidden_sizes|embed_dims|conv_dim|\w+_channels|num_filters": 64,
    r"depths|num_block_repeats": 2,
    r"(.*_)?(attention_heads|num_heads|n_heads?|num_key_value_heads|num_kv_heads|key_value_heads)": 4,
    _HEAD: 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"(.*_)?(d_state|state_size)|(mamba_)?chunk_size": 16,
    r"mamba_d_ssm": 128,
    r"qk_head_dim": 32,
}
# For a setting that has no default, and one that follows from those above.
_NEEDED = {"head_dim": 16, "vocab_size": VOCABULARY, "prediction_length": 4, "vocabulary_map": {"<image>": 300}}
_NEEDED |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "moe_topk": 2, "pad_token_id": 0}
_NEEDED |= {"top_k_experts": 2, "num_experts": 4, "moe_intermediate_size": 96, "num_key_value_heads": 4}
_BY_TYPE = {
    "bamba": {"attn_layer_indices": [1]},
    "bailing_hybrid": {"num_expert_group": 1, "n_group": 1},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "falcon_h1": {"mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba2": {"mamba_headdim": 16},
}
_DERIVED = ("out_features", "out_indices", "_out_features", "_out_indices", "stage_names", "per_layer_config")


@functools.cache
def architectures():
    """For each model type, the name of its class for the fullest task that transformers has."""
    tables = {name: table for name, table in vars(modeling_auto).items() if name.endswith("MAPPING_NAMES")}
    first = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS]
    rest = sorted(name for name in tables if name.startswith("MODEL_FOR") and "BACKBONE" not in name)
    found = {}
    for kind, names in (pair for table in (*first, *rest, "MODEL_MAPPING_NAMES") for pair in tables[table].items()):
        found.setdefault(kind, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def _capped(value, most):
    if isinstance(value, list | tuple):
        return [_capped(each, most) for each in value]
    return min(value, most) if type(value) is int else value


def _token(value, tokens):
    if isinstance(value, list):
        return [_token(each, tokens) for each in value]
    return tokens.setdefault(value, VOCABULARY - 1 - len(tokens)) if type(value) is int and value >= 256 else value


def _shrunk(values, sizes, needed, tokens):
    out, depths = {}, {}
    for key, value in values.items():
        pattern = next((pattern for pattern in reversed(sizes) if re.fullmatch(pattern, str(key))), None)
        if key in _DERIVED and _DEPTH in sizes:
            continue
        if isinstance(value, dict):
            value = _shrunk(value, sizes, needed, tokens)
        elif re.search(r"_(token|ids?|index)$", str(key)) and not pattern:
            value = _token(value, tokens)
        elif pattern == _DEPTH:
            depths |= {key: value} if type(value) is int and value > 2 else {}
        elif pattern:
            value = _capped(value, sizes[pattern])
        out[key] = needed.get(key) if value is None else value
    for key, depth in depths.items():  # one layer of each kind stays, since a hybrid's kinds come late
        lists = {name: v for name, v in out.items() if isinstance(v, list | tuple) and len(v) == depth}
        kinds = [str([v[index] for v in lists.values() if isinstance(v[index], str)]) for index in range(depth)]
        kept = sorted({0, 1, *map(kinds.index, kinds)})
        out |= {key: len(kept), **{name: [v[index] for index in kept] for name, v in lists.items()}}
    return out | _BY_TYPE.get(str(values.get("model_type")), {})


def tiny_models(kind):
    """Candidates, the smallest first. Settings hang together in ways that no name shows, so some do not run."""
    model_class = getattr(transformers, architectures()[kind])
    usual, tried = model_class.config_class().to_dict(), []
    all_but_one = ({pattern: size for pattern, size in _SIZES.items() if pattern != left} for left in reversed(_SIZES))
    widths_kept = dict(list(_SIZES.items())[:8])
    wide_heads = [_SIZES | {_HEAD: 32}, *(_SIZES | {_HEAD: size, "hidden_size": 4 * size} for size in (128, 64))]
    tables = [_SIZES, *wide_heads, *all_but_one, widths_kept]
    for values in (_shrunk(usual, sizes, needed, {}) for sizes in tables for needed in ({}, _NEEDED)):
        if values not in tried:
            tried.append(copy.deepcopy(values))
            with contextlib.suppress(Exception):
                config = model_class.config_class.from_dict(values)
                with torch.device("meta"):
                    fits = model_class(copy.deepcopy(config)).num_parameters() <= MOST_WEIGHTS
                if fits:
                    torch.manual_seed(0)
                    yield _stirred(model_class(config).float().eval())


@torch.no_grad()
def _stirred(model):
    """A gate or a weight that starts at zero would hide the layers behind it."""
    for parameter in (p for p in model.parameters() if p.is_floating_point() and p.numel()):
        if not parameter.isfinite().all() or parameter.abs().max() > 1e4:  # never initialized
            parameter.zero_()
        parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() < 2 else 0.4 / parameter[0].numel() ** 0.5)
    return model


def _setting(config, *names, default):
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    values = (getattr(part, name, None) for name in names for part in parts)
    value = next((value for value in values if isinstance(value, int | list | tuple) and value), default)
    return value if isinstance(value, int) else value[0]


def _guesses(model):
    """For each argument, values that it may take."""
    config, draw = model.config, torch.Generator().manual_seed(0)

    def noise(*shapes):
        return [torch.randn(shape, generator=draw) for shape in shapes]

    side, channels = _setting(config, "image_size", default=64), _setting(config, "num_channels", default=3)
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    frames, video = _setting(config, "max_source_positions", default=32), _setting(config, "num_frames", default=2)
    history = _setting(config, "context_length", default=32), _setting(config, "num_input_channels", default=1)
    ids = torch.randint(4, 30, (2, TOKENS), generator=draw)
    images = noise((1, channels, side, side), (1, video, channels, side, side)) if side <= 1024 else []
    patch = _setting(config, "patch_size", default=14) ** 2 * 3 * _setting(config, "temporal_patch_size", default=1)
    patches = noise((16, patch)) if "grid_thw" in inspect.signature(model.forward).parameters else []
    return {
        "hidden_states": patches,
        "grid_thw": [torch.tensor([[1, 4, 4]])],
        "input_ids": [ids, ids[:1]],
        "decoder_input_ids": [ids, ids[:1]],
        "pixel_values": patches or images,
        "pixel_values_videos": images[1:],
        "input_values": noise((1, 4000), (1, 1, 4000), (1, _setting(config, "max_length", default=64), bins)),
        "input_features": noise((1, bins, 2 * min(frames, 1500)), (1, 64, bins)),
        "past_values": noise((1, *history), (1, history[0])),
    }


def floats_in(output):
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def inputs_for(model):
    """The fullest guess that gives finite outputs, or None."""
    taken = inspect.signature(model.forward).parameters
    guesses = {name: values for name, values in _guesses(model).items() if name in taken and values}
    for count in range(min(len(guesses), 3), 0, -1):
        for names in itertools.combinations(guesses, count):
            for values in itertools.product(*(guesses[name] for name in names)):
                if "grid_thw" in names or len({len(value) for value in values}) == 1:
                    with contextlib.suppress(Exception), torch.no_grad():
                        outputs = floats_in(model(**(inputs := dict(zip(names, values, strict=True)))))
                        if outputs and not any(output.isnan().any() for output in outputs):
                            return inputs
    return None


def runnable_parts(model):
    """Inputs for the model, by the name "", and for each model within it that those do not reach, such as a tower."""
    parts = {name: part for name, part in model.named_modules() if isinstance(part, transformers.PreTrainedModel)}
    found, reached = {}, set()
    for name, part in parts.items():
        if part not in reached and (inputs := inputs_for(part)):
            found[name] = inputs
            with contextlib.ExitStack() as stack, torch.no_grad():
                for other in parts.values():
                    stack.enter_context(other.register_forward_pre_hook(lambda module, _: reached.add(module)))
                part(**inputs)
    return found
