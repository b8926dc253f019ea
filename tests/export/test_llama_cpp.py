"""llama.cpp itself encodes, decodes and runs what was exported."""

import functools
import json
import re
import subprocess
from pathlib import Path

import pytest
import torch

import qsdk
from chatting import chat_tokenizer
from llama_cpp_server import PROGRAM, llama_cpp, needs_llama_cpp
from qsdk._chat import gguf_tokenizer
from qsdk._export.gguf.places import Places
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from qsdk._models.choosing import plan_quantizing
from qsdk._spec.mixes import MIXES
from qsdk._spec.schemes import GGML_SCHEMES
from support import ROOT, SMOLLM, downloads, tiny_llama

transformers, t = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
gguf = pytest.importorskip("gguf")
pytestmark = needs_llama_cpp
TEXTS = [
    "The cat's here, isn't it? WE'LL see: they've 1234567 or 3.14159 (about 22/7) , and so on .",
    "def area(r):\n    if r <= 0:\n        return   None\n\n\treturn 3.14*r**2  # HTTPServer/path\r\n",
    "naïve café, Straße, привет мир, 你好，世界, ½ ٣٤ 🙂👍🏽",  # noqa: RUF001
    "the   end  \n \n  the end ",
    "a",
]
MARKS = "नमस्ते दुनिया, สวัสดีครับ"
SPACE, BYTES = gguf_tokenizer.SPACE, [f"<0x{n:02X}>" for n in range(256)]
RULES = {rule: name for name, rule in reversed(gguf_tokenizer.SPLITTINGS.items())}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 32}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4}
_GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 8}
_BIASES = {"attention_bias": True, "mlp_bias": True}
MODELS = {
    **{kind: {} for kind in ("mistral", "ministral3", "smollm3", "olmo2", "qwen2", "qwen3", "phi3")},
    "llama": _BIASES,
    "granite": {**_BIASES, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "mixtral": {"num_local_experts": 4},
    "olmo3": {"sliding_window": 8},
    "qwen2_moe": _SHARED,
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _SHARED,
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 8, "rope_parameters": {"rope_type": "default"}},
    "glm4_moe": {**_EXPERTS, "n_routed_experts": 8, "n_group": 2, "attention_bias": True, "use_qk_norm": True},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": {"sliding_window": 8, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32},
}


def exported(tokenizer, folder, **options):
    model = tiny_llama(vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=tokenizer.eos_token_id)
    return qsdk.export(model, folder / "model.gguf", tokenizer=tokenizer, **options)


def assert_agrees(file, tokenizer, *more):
    """llama.cpp, qsdk's reader of the file and the tokenizer. Only the last may drop a space that it put in front."""
    read = load_tokenizer(file)
    with llama_cpp(file) as theirs:
        for text in (*TEXTS, *more):
            assert theirs.encode(text) == tokenizer.encode(text) == read.encode(text), text
            tokens = tokenizer.encode(f"a{text}", add_special_tokens=False)
            assert theirs.decode(tokens).lstrip(" ") == tokenizer.decode(tokens) == read.decode(tokens), text


def trained(words, special, **options):
    """On whole texts, so that its merges cross every border that a rule may draw."""
    words.train_from_iterator([*TEXTS, MARKS], t.trainers.BpeTrainer(vocab_size=600, special_tokens=special, **options))
    return json.loads(words.to_str())["model"]


def of_bytes(rule):
    (words := t.Tokenizer(t.models.BPE())).pre_tokenizer = t.pre_tokenizers.ByteLevel(False, use_regex=False)
    trained(words, ["<|im_end|>", "<|im_start|>"], initial_alphabet=t.pre_tokenizers.ByteLevel.alphabet())
    words.model.ignore_merges = rule.whole_words
    words.pre_tokenizer, words.decoder = gguf_tokenizer.pre_tokenizer(rule), t.decoders.ByteLevel()
    words.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|im_end|>")


def of_pieces(prefixed, added=()):
    (words := t.Tokenizer(t.models.BPE())).pre_tokenizer = t.pre_tokenizers.Metaspace()
    model = trained(words, ["<unk>", "<s>", "</s>", *BYTES], limit_alphabet=50, max_token_length=6)
    words = t.Tokenizer(t.models.BPE(model["vocab"], list(map(tuple, model["merges"])), unk_token="<unk>"))
    words.model.byte_fallback = True
    words.normalizer = t.normalizers.Sequence(
        [*[t.normalizers.Prepend(SPACE)] * prefixed, t.normalizers.Replace(" ", SPACE)]
    )
    steps = [t.decoders.Replace(SPACE, " "), t.decoders.ByteFallback(), t.decoders.Fuse()]
    words.decoder = t.decoders.Sequence([*steps, *[t.decoders.Strip(" ", 1, 0)] * prefixed])
    words.post_processor = t.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    words.add_tokens(list(added))
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles)


@pytest.mark.parametrize("rule", RULES, ids=RULES.get)
def test_each_rule_for_splitting_bytes(rule, tmp_path):
    tokenizer = of_bytes(rule)
    # Under these two, build 9222 of llama.cpp ends a word at a combining mark. Its later source does not.
    marks = [] if RULES[rule] in ("gpt-4o", "tekken") else [MARKS]
    assert_agrees(exported(tokenizer, tmp_path), tokenizer, "<|im_start|>user\n <think> hi<|im_end|>\n", *marks)


@pytest.mark.parametrize("prefixed", [True, False], ids=["llama 2", "gemma"])
def test_sentencepiece(prefixed, tmp_path):
    tokenizer = of_pieces(prefixed)
    assert_agrees(exported(tokenizer, tmp_path), tokenizer, "the end</s> the<s>end", MARKS)


def test_added_tokens_of_spaces_are_printed_as_spaces(tmp_path):
    spaces = [t.AddedToken(SPACE * count, normalized=True) for count in range(2, 9)]
    tokenizer = of_pieces(False, [*spaces, t.AddedToken("\n\n", normalized=False)])
    assert tokenizer.tokenize("a    b")[1] == SPACE * 4
    assert_agrees(exported(tokenizer, tmp_path), tokenizer)


def test_markers_that_take_the_space_after_them(tmp_path):
    markers = [t.AddedToken(text, special=True, rstrip=True) for text in ("</s>", "<|user|>", "<|end|>")]
    tokenizer = of_pieces(True, [*markers, t.AddedToken("<|endoftext|>", special=True)])
    assert_agrees(exported(tokenizer, tmp_path), tokenizer, "<|user|>\nthe end<|end|>\n the")


def test_what_is_refused_does_differ(tmp_path):
    tokenizer = chat_tokenizer("pieces")
    with pytest.raises(qsdk.QsdkError, match="into other tokens"):
        exported(tokenizer, tmp_path)
    with llama_cpp(exported(tokenizer, tmp_path, allow_differences=True)) as theirs:
        assert theirs.encode("the<|im_end|>the") != tokenizer.encode("the<|im_end|>the")


@downloads
@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2"])
def test_a_real_tokenizer(name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_agrees(exported(tokenizer, tmp_path), tokenizer, (ROOT / "README.md").read_text(), tokenizer.eos_token)


def tiny(kind, **changes):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 6, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    tokens = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 63}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for bias in (parameter for name, parameter in model.named_parameters() if name.endswith("bias")):
        bias.data.normal_(0, 0.3)
    return model


def letters(count):
    texts = [*"abcdefghijklmnopqrstuvwxyz", "Ċ", "ab"]
    texts += [f"t{number}" for number in range(count - len(texts) - 1)]
    words = t.Tokenizer(t.models.BPE({text: number for number, text in enumerate(texts)}, [("a", "b")]))
    words.pre_tokenizer, words.decoder = t.pre_tokenizers.ByteLevel(False), t.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|im_end|>")


def as_table(function):
    """llama.cpp looks GELU up in a table of float16."""
    return lambda x: function(x.half().float()).half().float()


@pytest.mark.parametrize("kind", MODELS)
def test_an_architecture_gives_transformers_probabilities(kind, tmp_path):
    model, tokens = tiny(kind), list(range(1, 41))
    with llama_cpp(qsdk.export(model, tmp_path / "model.gguf", tokenizer=letters(64))) as theirs:
        got = theirs.log_probabilities(tokens, 64)
    for gelu in (module for module in model.modules() if "GELU" in type(module).__name__):
        gelu.forward = as_table(gelu.forward)
    expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0)
    bound = 1e-3 if "gemma" in kind else 1e-4  # a value may fall on either side of a step in that table
    assert (got - expected).norm() < bound * (expected - expected.mean()).norm()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("qwen3", "attention_bias", True), ("smollm3", "mlp_bias", True), ("qwen2", "head_dim", 64),
        ("olmo2", "tie_word_embeddings", True), ("gemma2", "tie_word_embeddings", False),
    ],
)  # fmt: skip
def test_a_model_that_llama_cpp_cannot_load_is_refused(kind, name, value, tmp_path):
    export = functools.partial(qsdk.export, tiny(kind, **{name: value}), tmp_path / "model.gguf", tokenizer=letters(64))
    with pytest.raises(qsdk.QsdkError, match=f"its {kind} cannot have {name}={value}"):
        export()
    with pytest.raises(AssertionError, match="error loading model"), llama_cpp(export(allow_differences=True)):
        pass


def llama_quantize(*arguments):
    command = [Path(PROGRAM).with_name("llama-quantize"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.native
def test_every_type_that_qsdk_fills_decodes_and_runs_there_as_it_does_here(tmp_path):
    model = tiny("llama", hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=3)
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    config = qsdk.QuantizationConfig("q4_k_m", layers=dict(zip(layers, GGML_SCHEMES, strict=False)))
    ids, tokens = torch.randint(63, (16, 32)), list(range(1, 41))
    file = qsdk.export(model, tmp_path / "model.gguf", quantize=config, calibration=ids, tokenizer=letters(64))
    assert {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(file).tensors} >= set(GGML_SCHEMES)

    llama_quantize("--allow-requantize", file, decoded := tmp_path / "decoded.gguf", "F32")
    ours, theirs = qsdk.load_pretrained(file, torch.float32), qsdk.load_pretrained(decoded, torch.float32)
    for name in layers:
        torch.testing.assert_close(qsdk.dequantize(ours.get_submodule(name).qweight), theirs.get_submodule(name).weight)
    expected = ours(torch.tensor([tokens])).logits[0, -1].log_softmax(0)
    for path, bound in ((decoded, 1e-4), (file, 0.1)):  # with packed weights, it rounds activations to 8 bits
        with llama_cpp(path) as server:
            assert (server.log_probabilities(tokens, 64) - expected).norm() < bound * (
                expected - expected.mean()
            ).norm()


@pytest.mark.parametrize(("key_heads", "tied"), [(1, False), (4, True)])
def test_each_mix_gives_each_tensor_the_type_that_llama_quantize_does(key_heads, tied, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 17}
    model = tiny("llama", **sizes, num_key_value_heads=key_heads, tie_word_embeddings=tied).half()
    dense, names = qsdk.export(model, tmp_path / "dense.gguf", tokenizer=letters(64)), Places(model)
    for mix in MIXES:
        printed = llama_quantize("--dry-run", dense, mix.upper())
        theirs = {name: kind.lower() for name, kind in re.findall(r"(\S+\.weight) .*-> .*\((\w+)\)", printed)}
        plan = plan_quantizing(model, qsdk.QuantizationConfig(mix, embeddings=True, skip=[]))
        ours = {names.find(step.keys[0]).name: step.format.scheme for step in plan.steps}
        # With no importance matrix, as here, it gives these more bits.
        unlike = {"iq3_xxs": ("attn_v", "ffn_down"), "iq4_xs": ("ffn_down",)}.get(mix, ())
        assert ours.keys() == theirs.keys()
        assert not {
            (name, kind) for name, kind in ours.items() - theirs.items() if name.split(".")[-2] not in unlike
        }, mix
