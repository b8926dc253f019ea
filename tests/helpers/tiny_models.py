"""A tiny random model of any of transformers' architectures, and inputs that it takes."""

import contextlib
import copy
import inspect
import itertools
import re

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

VOCABULARY, TOKENS, MOST_WEIGHTS = 320, 8, 12_000_000
_TASKS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
_DEPTH = r"(.*_)?(layers|n_layer|depth|num_blocks|n_blocks)"
# What a setting becomes, by its name. Each table is tried with those before it, the longest combination first.
_SIZES = [
    {
        r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
        r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|n_inner|dff|d_inner|mlp_dim|feedforward)": 96,
        r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
        r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts": 2,
        r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
        r"num_kv_shared_layers|num_nextn_predict_layers": 0,
        r"max_position_embeddings|n_positions|codebook_size": 512,
    },
    {
        r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_size|projection_dim)|dim": 64,
        r"(.*_)?(attention_heads|num_heads|n_heads?|num_key_value_heads|num_kv_heads|key_value_heads)": 4,
        r"(.*_)?(head_dim|head_size|d_kv|d_head|kv_channels|rotary_dim)": 16,
        r"(.*_)?lora_rank|lru_width|word_embed_proj_dim|attention_hidden_size|cross_attention_dim": 64,
    },
    {r"mamba_(n|num)_heads|n_mamba_heads": 8, r"mamba_d_head|mamba_headdim|(.*_)?(d_state|state_size)": 16,
     r"(mamba_)?n_?groups": 1, r"mamba_d_ssm": 128, r"(mamba_)?chunk_size": 16, r"qk_head_dim": 32},
]  # fmt: skip


def architectures():
    """For each model type, the name of its class for the fullest task that transformers has."""
    tables = {name: table for name, table in vars(modeling_auto).items() if name.endswith("MAPPING_NAMES")}
    first = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS]
    rest = sorted(name for name in tables if name.startswith("MODEL_FOR") and "BACKBONE" not in name)
    found = {}
    for kind, names in (pair for table in (*first, *rest, "MODEL_MAPPING_NAMES") for pair in tables[table].items()):
        found.setdefault(kind, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def _shrunk(values, sizes, tokens):
    out = dict(values)
    for key, value in values.items():
        if isinstance(value, dict):
            out[key] = _shrunk(value, sizes, tokens)
        elif not isinstance(key, str):
            continue
        elif re.search(r"token_(id|index)$|_token$|^\w+_(id|index)$", key) and isinstance(value, int | list):
            small = [tokens.setdefault(t, VOCABULARY - 1 - len(tokens)) if type(t) is int and t >= 256 else t
                     for t in (value if isinstance(value, list) else [value])]  # fmt: skip
            out[key] = small if isinstance(value, list) else small[0]
        elif type(value) is int:
            out[key] = min([value, *(size for pattern, size in sizes.items() if re.fullmatch(pattern, key))])
        elif key == "depths" and isinstance(value, list | tuple):
            out[key] = [min(depth, 2) if type(depth) is int else depth for depth in value]
        elif key == "mrope_section" and len(sizes) > len(_SIZES[0]):
            out[key] = [2, 3, 3]
    for key, depth in values.items():
        if type(depth) is int and depth > 2 and re.fullmatch(_DEPTH, str(key)) and out[key] == depth:
            # One layer of each kind stays, since a hybrid's kinds come late.
            lists = {name: v for name, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
            kinds = [str([v[i] for v in lists.values() if isinstance(v[i], str)]) for i in range(depth)]
            kept = sorted({0, 1, *map(kinds.index, kinds)})
            out |= {key: len(kept), **{name: [v[i] for i in kept] for name, v in lists.items()}}
    return out


def tiny_models(kind):
    """Candidates, the smallest first. Settings hang together in ways that no name shows, so some do not run."""
    model_class = getattr(transformers, architectures()[kind])
    config_class = model_class.config_class
    usual = config_class().to_dict()
    merged = [{k: v for table in _SIZES[:count] for k, v in table.items()} for count in (3, 2, 1)]
    # With head_dim at 32 there is room for a rotary part, or for an expansion by two.
    wide = [merged[0] | {r"(.*_)?(head_dim|head_size|d_kv|d_head|kv_channels|rotary_dim)": 32}]
    tried = []
    for values in (_shrunk(usual, sizes, {}) for sizes in (*merged[:2], *wide, merged[2])):
        if values not in tried:
            tried.append(copy.deepcopy(values))
            with contextlib.suppress(Exception):
                config = config_class.from_dict(values)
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
    return {
        "input_ids": [ids, ids[:1]],
        "decoder_input_ids": [ids, ids[:1]],
        "pixel_values": images,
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
                if len({len(value) for value in values}) == 1:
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
