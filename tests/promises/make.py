"""Makes a release's files, which every later release must open. Run it once, at that release:

PYTHONPATH=tests/helpers python tests/promises/make.py tests/data/release_<commit>
"""

import json
import re
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

import qsdk
from qsdk._conformance.recipes import RECIPES, make_weight, recipe_format
from support import ROOT, run_qsdk

IDS = torch.arange(6)[None]


def tiny(family, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 60, "initializer_range": 0.1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_model(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_expected(model, folder)


def save_expected(model, folder):
    weights = qsdk.read_checkpoint(folder).items()
    sums = {f"sums.{name}": qsdk.dequantize(weight).double().sum(-2) for name, weight in weights}
    save_file({"input_ids": IDS, "logits": model(IDS).logits, **sums}, folder / "expected.safetensors")


def every_kind_of_weight():
    model = qsdk.quantize_model(tiny("llama", intermediate_size=256, num_hidden_layers=8), embeddings=True)
    layers = [layer for layer in model.modules() if isinstance(layer, qsdk.nn.QuantizedLinear)]
    layers.sort(key=lambda layer: -layer.in_features)
    recipes = [name for name in RECIPES if name != "vptq-65536"]  # its tables alone take half a megabyte
    recipes.sort(key=lambda name: "lattice" not in RECIPES[name][1])  # these need the widest layers
    assert len(layers) >= len(recipes)
    for layer, name in zip(layers, recipes, strict=False):
        layer.qweight = make_weight(name, recipe_format(name, *layer.weight.shape), "random", torch.initial_seed())
    return model


def pickles():
    """name -> an object, what to call it with, and its result."""
    x, dense = torch.randn(2, 32), torch.nn.Linear(32, 8)
    linear = qsdk.nn.QuantizedLinear.from_linear
    tied = qsdk.quantize_model(tiny("llama", tie_word_embeddings=True), "int8", embeddings=True)
    adapted = peft.get_peft_model(
        torch.nn.Sequential(linear(dense)), peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    ).base_model.model
    experts = qsdk.quantize_model(tiny("mixtral", num_local_experts=3)).model.layers[0].mlp.experts
    calls = {
        "linear": (linear(dense), (x,)),
        "linear_int8_activations": (linear(dense, "int4", symmetric=False, activations="int8"), (x.sign() * 127,)),
        "embedding_and_head": (torch.nn.Sequential(tied.model.embed_tokens, tied.lm_head), (IDS,)),
        "experts": (experts, (x, torch.tensor([[0, 2], [1, 0]]), torch.rand(2, 2))),
        "lora": (adapted, (x,)),
    }
    yield from ((name, (layer, given, layer(*given))) for name, (layer, given) in calls.items())
    yield "whole_model", (tied, (IDS,), tied(IDS).logits)
    yield "whole_model_with_cache", (tied, (IDS, None, None, tied(IDS).cache), tied(IDS.repeat(1, 2)).logits[:, 6:])
    weight = qsdk.quantize(torch.randn(2, 8, 32), "mxfp4")
    yield "weight", (qsdk.dequantize, (weight,), qsdk.dequantize(weight))
    config = qsdk.QuantizationConfig("int4", group_size=16, skip=["lm_head"])
    yield "records", (config, tied.quantization_report, tied.config.quantization_config, tied.hf_quantizer)


def save_adapter(folder):
    """Its base has a relative path, so it opens from its parent folder."""
    tiny("llama").save_pretrained(folder / "base")
    model = qsdk.load_pretrained(folder / "base", quantize="nf4")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.active_peft_config.base_model_name_or_path = "base"
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter" / "README.md").unlink()
    save_file({"input_ids": IDS, "logits": model(IDS).logits}, folder / "logits.safetensors")


def documented():
    """The names and the options that the manual shows."""
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    names = set(re.findall(r"(?<![\w./-])qsdk(?:\.[a-zA-Z]\w*)+", pages))
    for module, imported in re.findall(r"from (qsdk[\w.]*) import ([\w, ]+)", pages):
        names.update(f"{module}.{name}" for name in imported.split(", "))
    commands = re.findall(r"^  ([a-z-]+)  ", run_qsdk("--help").stdout.partition("Commands:")[2], re.MULTILINE)
    shown = set(re.findall(r"--[a-z-]+", pages))
    options = {
        name: sorted(shown & set(re.findall(r"--[a-z-]+", run_qsdk(name, "--help").stdout))) for name in commands
    }
    return {"names": sorted(names), "commands": options}


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    (folder / "pickles").mkdir(parents=True)
    (folder / "documented.json").write_text(json.dumps(documented(), indent=1) + "\n")
    save_model(every_kind_of_weight(), folder / "models" / "every_kind_in_shards", max_shard_size="200KB")
    tied = qsdk.quantize_model(tiny("llama", tie_word_embeddings=True), "int4", embeddings=True, symmetric=False)
    save_model(tied, folder / "models" / "tied_embedding")
    experts = qsdk.quantize_model(tiny("gpt_oss", num_local_experts=3, num_experts_per_tok=2))
    save_model(experts, folder / "models" / "transposed_experts")
    save_model(qsdk.quantize_model(tiny("gpt2", max_position_embeddings=8), "int8"), folder / "models" / "conv1d")
    budgeted = qsdk.quantize_model(tiny("llama", hidden_size=128), bits=5, calibration=torch.randint(60, (8, 16)))
    save_model(budgeted, folder / "models" / "budgeted")
    save_adapter(folder / "tuned")
    run_qsdk("convert", folder / "tuned" / "base", converted := folder / "models" / "converted", "--tokenizer", "none")
    save_expected(qsdk.load_pretrained(converted), converted)
    for name, value in pickles():
        torch.save(value, folder / "pickles" / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
