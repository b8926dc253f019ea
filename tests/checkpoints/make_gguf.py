"""Makes tests/data/gguf: a tiny random model of each architecture, written by llama.cpp's own converter.

The expected logits are those of the transformers model that went in, whose weights Q8_0 holds exactly.
Usage: python tests/checkpoints/make_gguf.py LLAMA_CPP_SOURCE [names...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "data" / "gguf"
SIZES = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 64}
WINDOWS = {"sliding_window": 4, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
YARN |= {"beta_fast": 2.0, "beta_slow": 0.5}
LOCAL = {"rope_type": "default", "rope_theta": 30.0}
LINEAR = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 3,
    "rope_parameters": {**LOCAL, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}  # fmt: skip
GPT_OSS = {**WINDOWS, "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
GEMMA4 = {**WINDOWS, "global_head_dim": 32, "final_logit_softcapping": 3.0, "intermediate_size": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0], "long_factor": [2.0, 5.0, 9.0], "rope_theta": 30.0}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 32}
SECTIONS = {"rope_parameters": {**LOCAL, "mrope_section": [4, 2, 2], "mrope_interleaved": True}}
DEEPSEEK = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 4, "routed_scaling_factor": 1.5}
DEEPSEEK |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 32}
GROUPED = {**DEEPSEEK, "n_routed_experts": 6, "n_group": 3, "topk_group": 2}
LATENT = {**DEEPSEEK, "num_attention_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32}
LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 32}

# name -> model type, its settings, and the converter's
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 3, "intermediate_size": 32}, {}),
    "llama-merged": ("llama", {"attention_bias": True}, {"fuse_qkv": True}),
    "mistral3": ("ministral3", {"rope_parameters": {
        **YARN, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.5}}, {}),
    "granite": ("granite", {
        "head_dim": 8, "attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5,
        "logits_scaling": 2.0, "tie_word_embeddings": True}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "intermediate_size": 32}, {}),
    "olmo2": ("olmo2", {}, {}),
    "olmo3": ("olmo3", {**WINDOWS, "rope_parameters": {
        "full_attention": {**YARN, "attention_factor": 1.3}, "sliding_attention": LOCAL}}, {}),
    "qwen2moe": ("qwen2_moe", SHARED, {}),
    "qwen3moe-dense": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}, {"ftype": "MOSTLY_F16"}),
    "qwen3vl": ("qwen3_vl", SECTIONS, {}),
    "qwen3vlmoe": ("qwen3_vl_moe", {**EXPERTS, **SECTIONS}, {}),
    "qwen35": ("qwen3_5_text", {**LINEAR, "tie_word_embeddings": True}, {}),
    "qwen35moe": ("qwen3_5_moe_text", {**LINEAR, **SHARED, "linear_num_value_heads": 2}, {"fuse_gate_up_exps": True}),
    "gpt-oss": ("gpt_oss", {**GPT_OSS, "rope_parameters": {**YARN, "truncate": True}}, {}),
    "gpt-oss-dense": ("gpt_oss", {**GPT_OSS, "rope_parameters": {**YARN, "truncate": False}}, {"ftype": "MOSTLY_F16"}),
    "gemma2": ("gemma2", {
        **WINDOWS, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, {}),
    "gemma3": ("gemma3_text", {
        "num_hidden_layers": 6, "sliding_window": 4, "query_pre_attn_scalar": 8, "head_dim": 8, "intermediate_size": 32,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 90.0}, "sliding_attention": LOCAL,
        }}, {}),
    "gemma4": ("gemma4_text", {
        **GEMMA4, "num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 32}, {}),
    "gemma4-experts": ("gemma4_text", {
        **GEMMA4, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32}, {}),
    "deepseek2": ("deepseek_v2", {**LATENT, "q_lora_rank": None, "n_shared_experts": 2, "rope_parameters": {
        **YARN, "mscale": 0.7, "mscale_all_dim": 0.7}}, {}),
    "deepseek2-v3": ("deepseek_v3", {**LATENT, **GROUPED}, {}),
    "glm4moe": ("glm4_moe", {**GROUPED, "use_qk_norm": True, "attention_bias": True}, {}),
    "phi3": ("phi3", {
        "head_dim": 8, "original_max_position_embeddings": 16, "sliding_window": 9,
        "rope_parameters": {**LONG, "partial_rotary_factor": 0.75}}, {}),
}  # fmt: skip


@torch.no_grad()
def build(model_type, settings):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(SIZES | settings))
    if "vl" in model_type:
        config = transformers.AutoConfig.for_model(model_type, text_config=settings, vision_config=VISION)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or "bias" in name or "conv" in name:
            tensor.copy_(
                torch.rand_like(tensor) + 0.5 if "norm" in name or "scal" in name else torch.randn_like(tensor) / 3
            )
        else:  # a 127 in every 32, along either side
            rows, columns = (torch.arange(side) for side in tensor.shape[-2:])
            codes = torch.randint_like(tensor, -100, 101).masked_fill((rows[:, None] - columns) % 32 == 0, 127)
            tensor.copy_(codes / 512)
    return model.eval()


def convert(model, file, ftype="MOSTLY_Q8_0", **options):
    import conversion
    import gguf

    conversion.TextModel.prepare_metadata.__globals__["logger"].setLevel("ERROR")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if model.config.model_type == "qwen3_vl_moe":  # Qwen published its experts transposed
            state = {name: t.mT.contiguous() if ".experts." in name else t for name, t in model.state_dict().items()}
            save_file(state, Path(folder, "model.safetensors"))
        kind = conversion.get_model_class(type(model).__name__)
        kind.set_vocab, kind.no_mtp = lambda self: self.gguf_writer.add_tokenizer_model("none"), True
        kind._create_vocab_sentencepiece = lambda self: [range(SIZES["vocab_size"])]  # Gemma 3 counts its tokens
        Path(folder, "tokenizer.model").touch()
        kind(Path(folder), gguf.LlamaFileType[ftype], file, model_name="tiny", eager=True, **options).write()


def main(source, *names):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    for name in names or MODELS:
        model = build(*MODELS[name][:2])
        ids = torch.randint(3, SIZES["vocab_size"], (1, 20))
        with torch.no_grad():
            save_file({"input_ids": ids, "logits": model(ids).logits}, FOLDER / f"{name}.safetensors")
        convert(model, FOLDER / f"{name}.gguf", **MODELS[name][2])


if __name__ == "__main__":
    main(*sys.argv[1:])
