"""From GGUF's keys to transformers' config, by an architecture's description."""

from collections.abc import Mapping

from qsdk._checkpoints.readers.gguf.architecture import Architecture, Config
from qsdk._checkpoints.readers.gguf.architectures import ARCHITECTURES
from qsdk._checkpoints.readers.gguf.header import Header
from qsdk._checkpoints.readers.gguf.rope import rope_parameters
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError

STOP_TEXTS = {
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
    "<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>",
}  # fmt: skip
# Of generation, under general.sampling.
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
REAL_KEYS = ("logit_scale",)


def describe_model(settings: Settings, tensors: Mapping[str, Stored]) -> tuple[Architecture, Config]:
    family = settings.word("general.architecture", among=sorted({each.family for each in ARCHITECTURES}))
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{settings.where}: tensor token_embd.weight is missing")
    header = Header(settings, family, tensors)
    architecture = next(each for each in ARCHITECTURES if each.family == family and each.when(header))
    config = {"model_type": architecture.model_type, "architectures": [architecture.model_class], **_common(header)}
    head_size = config["head_dim"]
    for name, key in architecture.keys.items():
        config[name] = (header.positive if key in REAL_KEYS else header.integer)(key)
    if "num_experts_per_tok" in config:
        header.count("expert_used_count", header.count("expert_count"))
    config |= {**architecture.fixed, **architecture.settings(header, config), **_special_tokens(settings, config)}
    sampling = {name: settings.get(f"general.sampling.{key}") for name, key in SAMPLING.items()}
    config |= {name: round(value, 6) for name, value in sampling.items() if type(value) in (int, float) and value > 0}
    header.check_unread(head_size, config["max_position_embeddings"], config["hidden_size"])
    return architecture, config


def _common(header: Header) -> Config:
    def first(key: str, default: int) -> int:
        """Of a key that a few architectures give for each block. The tensors' shapes show if the others differ."""
        return listed[0] if (listed := header.each(key)) else header.integer(key, default=default)

    hidden, heads, tensors = header.integer("embedding_length"), header.integer("attention.head_count"), header.tensors
    head_size = header.integer("attention.key_length", default=hidden // heads)
    if head_size % 2:
        raise header.invalid("attention.key_length", f"an even size for a head, not {head_size}")
    has_dense_network = (
        header.get("feed_forward_length") is not None or header.get("expert_feed_forward_length") is None
    )
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": first("feed_forward_length", 0) if has_dense_network else hidden,
        "num_hidden_layers": header.blocks - header.count("nextn_predict_layers", header.blocks - 1),
        "num_attention_heads": heads,
        "num_key_value_heads": first("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": header.integer("context_length"),
        "rms_norm_eps": header.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(header, head_size),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def _special_tokens(settings: Settings, config: Config) -> Config:
    def token(role: str) -> int | None:
        number = settings.get(f"tokenizer.ggml.{role}_token_id")
        return number if type(number) is int and 0 <= number < config["vocab_size"] else None

    # A file often gives only one stop token a key, so llama.cpp also knows them by their text.
    texts = texts if isinstance(texts := settings.get("tokenizer.ggml.tokens"), list) else []
    named = {text: number for number, text in enumerate(texts[: config["vocab_size"]]) if text in STOP_TEXTS}
    keyed = [token(role) for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
    between = (
        named.get("<|end|>") if "<|return|>" in named else None
    )  # gpt-oss goes on after it, from thought to answer
    stops = list(dict.fromkeys(number for number in (*keyed, *named.values()) if number not in (None, between)))
    ending = stops if len(stops) > 1 else next(iter(stops), None)
    return {"eos_token_id": ending, "bos_token_id": token("bos"), "pad_token_id": token("padding")}
