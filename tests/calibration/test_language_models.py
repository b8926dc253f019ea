import copy
import json
import weakref

import pytest
import torch

import qsdk
from qsdk._calibration import budget
from qsdk._integrations import calibrating, calibration_data
from qsdk._integrations.transformers import samples
from support import relative_error, save_with_letters, tiny_llama, tiny_moe

transformers = pytest.importorskip("transformers")
IDS = torch.randint(27, (32, 16), generator=torch.Generator().manual_seed(0))
TEXT = "the quick brown fox jumps over the lazy dog " * 30


def gpt2():
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=4, vocab_size=200, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


MODELS = {
    "llama": lambda: tiny_llama(tied=True, num_hidden_layers=1),
    "gpt2": gpt2,
    "mixtral": lambda: tiny_moe("mixtral", num_hidden_layers=1),
    "gpt_oss": lambda: tiny_moe("gpt_oss", num_hidden_layers=1),
}


def quantized(model, **options):
    return qsdk.quantize_model(copy.deepcopy(model), quiet=True, **options)


def same(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def record(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.fixture
def folder(tmp_path):
    return save_with_letters(MODELS["llama"](), tmp_path / "dense")


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_loading_and_quantizing_in_place_calibrate_alike_and_the_result_reloads(family, tmp_path):
    (model := MODELS[family]()).save_pretrained(tmp_path / "dense")
    result, expected = qsdk.load_pretrained(tmp_path / "dense", calibration=IDS), model(IDS).logits
    assert same(result, quantized(model, calibration=IDS))
    assert relative_error(result(IDS).logits, expected) < 0.9 * relative_error(quantized(model)(IDS).logits, expected)
    result.save_pretrained(tmp_path / "out")
    assert same(qsdk.load_pretrained(tmp_path / "out"), result) and record(tmp_path / "out")["calibration"] == "batches"


def test_its_own_text_needs_no_tokenizer_and_follows_the_seed_alone():
    model = MODELS["llama"]()
    first, state = quantized(model, calibration="self"), torch.get_rng_state()
    model.generation_config.update(num_beams=2, max_new_tokens=1, eos_token_id=list(range(100)))
    again = quantized(model, calibration="self")
    assert same(first, again) and again.generation_config.num_beams == 2 and again.config.use_cache
    assert not same(first, quantized(model, calibration="self", seed=1)) and torch.equal(state, torch.get_rng_state())


def test_layers_with_massive_activations_have_8_bits_in_the_draft(monkeypatch):
    model, seen = MODELS["llama"](), {}
    model.model.layers[0].mlp.register_forward_pre_hook(
        lambda _, given: given[0] * torch.where(torch.arange(given[0].shape[1]) == 0, 100, 1)[:, None]
    )

    def note(draft, *_):
        block = draft.model.layers[0]
        seen.update(query=block.self_attn.q_proj.qweight.format.bits, down=block.mlp.down_proj.qweight.format.bits)
        raise KeyboardInterrupt

    monkeypatch.setattr(samples, "written_by", note)
    with pytest.raises(KeyboardInterrupt):
        quantized(model, calibration="self")
    assert seen == {"query": 4, "down": 8}


def test_a_third_of_the_data_gives_a_budget_the_costs_that_all_of_it_does(monkeypatch):
    monkeypatch.setattr(calibration_data, "_TOKENS_IN_A_BATCH", 256)
    model, ids, found = MODELS["llama"](), torch.randint(200, (100, 16)), []

    def note(plan, costs, bits):
        found.append(torch.tensor([own[0] for own in costs.values()]))
        raise KeyboardInterrupt

    monkeypatch.setattr(budget, "share_out", note)
    for data in (ids, [{"input_ids": some} for some in ids.split(16)]):
        with pytest.raises(KeyboardInterrupt):
            quantized(model, calibration=data, bits=4)
    torch.testing.assert_close(*found, rtol=0.3, atol=0)


def test_the_drafts_first_weights_are_freed_as_their_layers_are_calibrated(folder, monkeypatch):
    alive = []

    def calibrate(draft, *arguments, original=calibrating.calibrate):
        first = weakref.ref(draft.model.layers[0].mlp.up_proj.qweight.tensors["codes"].untyped_storage())
        plan = original(draft, *arguments)
        alive.append(first() is not None)
        return plan

    monkeypatch.setattr(calibrating, "calibrate", calibrate)
    qsdk.load_pretrained(folder, calibration="self")
    assert alive == [False]


def test_the_text_follows_the_models_own_probabilities():
    model, chances = MODELS["llama"](), torch.tensor([0.7, 0.0, 0.3] + [0.0] * 197)
    model.lm_head.register_forward_hook(lambda _, __, logits: chances.log().expand_as(logits))
    text = samples.written_by(model, 0, 512)
    assert text.shape == (64, 8) and len(text[:, 0].unique()) > 40 and text[:, 1:].unique().tolist() == [0, 2]
    assert (text[:, 1:] == 0).float().mean() == pytest.approx(0.7, abs=0.07)


def test_texts_come_as_strings_or_a_file_and_are_never_saved(folder, tmp_path):
    (file := tmp_path / "notes.txt").write_text(TEXT, "utf-8-sig")
    result = qsdk.load_pretrained(folder, calibration=file, seed=3)
    assert same(result, quantized(qsdk.load_pretrained(folder), calibration=[TEXT], seed=3))
    result.save_pretrained(tmp_path / "out")
    assert (record(tmp_path / "out")["calibration"], record(tmp_path / "out")["seed"]) == ("texts", 3)
    assert "quick" not in (tmp_path / "out" / "config.json").read_text()


def test_rows_of_a_tokenized_data_set_are_read_in_every_form_without_their_padding(folder, tmp_path):
    datasets, rows = pytest.importorskip("datasets"), torch.randint(2, 27, (300, 8)).tolist()
    padded = [{"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * 8, "labels": ids} for ids in rows]
    (file := tmp_path / "rows.jsonl").write_text("\r\n\n".join(map(json.dumps, padded)), "utf-8-sig")
    table, model = datasets.Dataset.from_list(padded), qsdk.load_pretrained(folder)
    first = quantized(model, calibration=rows)
    for data in (padded, file, table, table.with_format("torch"), table.with_format("numpy"), table[:]):
        assert same(quantized(model, calibration=data), first)
    assert (
        not same(first, quantized(model)) and first.config.quantization_config.to_dict()["calibration"] == "token rows"
    )


def test_rows_that_open_with_the_models_first_token_give_samples_that_do():
    rows = [[1, *range(2, 30)], [1, *range(30, 58)]]
    drawn = samples.drawn_from_rows(rows, 1, 8, 0, 512)
    assert (drawn[:, 0] == 1).all() and drawn[:, 1:].flatten().sort().values.tolist() == list(range(2, 58))


def test_rows_with_a_text_are_texts(folder, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"text": TEXT, "id": 1}))
    first = qsdk.load_pretrained(folder, calibration=[TEXT])
    assert all(same(qsdk.load_pretrained(folder, calibration=data), first) for data in (file, [{"text": TEXT}]))


@pytest.mark.parametrize("data", [None, [TEXT], [list(range(27)) * 40]], ids=["self", "texts", "rows"])
def test_the_amount_of_data_is_the_one_asked_for(data, folder):
    model, seen = qsdk.load_pretrained(folder), []
    model.model.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["input_ids"].numel() * torch.is_grad_enabled()), with_kwargs=True
    )
    qsdk.quantize_model(model, calibration=data, calibration_tokens=128, quiet=True)
    assert sum(seen) == 128


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_models_that_cannot_write_take_texts(kind, tmp_path):
    sizes = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=64, d_ff=64, num_decoder_layers=1)
    extra = {"add_pooling_layer": False} if kind == "bert" else {}
    model = transformers.AutoModel.from_config(config, **extra).eval()
    model.name_or_path = save_with_letters(model, tmp_path)
    with pytest.raises(qsdk.QsdkError, match=r"cannot write its own.*pass texts"):
        quantized(model, calibration="self")
    assert not same(quantized(model, calibration=[TEXT]), quantized(model))


def test_what_cannot_be_calibrated_says_why(folder, tmp_path):
    config = qsdk.QuantizationConfig(calibration="self")
    with pytest.raises(qsdk.QsdkError, match="load_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    qsdk.load_pretrained(folder, quantize="nf4").save_pretrained(tmp_path / "packed")
    for place, options, words in (
        (folder, {"calibration": ["abc"]}, "has 3 tokens, and needs 8"),
        (folder, {"calibration": IDS + 190}, "ids from 0 to 199"),
        (folder, {"calibration": [[1] * 8, [2, "a"]]}, "row 2 of the calibration data"),
        (folder, {"calibration": [[1] * 8, "a"]}, "mixes"),
        (folder, {"calibration": IDS, "calibration_tokens": 100}, "used whole"),
        (folder, {"calibration_tokens": 5}, "64 to 1,048,576"),
        (folder, {"bits": 4, "tp_plan": "auto"}, "calibrate once"),
        (folder, {"layers": {"nowhere": "int8"}}, "no such module"),
        (folder, {"calibration": IDS, "device_map": {"": "disk"}}, "offloaded"),
        (tmp_path / "packed", {"calibration": "self"}, "already quantized"),
    ):
        with pytest.raises(qsdk.QsdkError, match=words):
            qsdk.load_pretrained(place, **options)


def test_convert_keeps_a_budget_and_inspect_shows_the_choice(qsdk_command, tmp_path):
    folder, out = save_with_letters(tiny_llama(tied=True), tmp_path / "dense"), tmp_path / "out"
    assert qsdk_command("convert", folder, out, "--bits", 4.2, "--layer", "1.mlp.up_proj=int8", "--seed", 2)[0] == 0
    report = json.loads(qsdk_command("inspect", out, "--json")[1])
    assert 4 < report["bits_per_weight"] <= 4.2 and report["calibration"] == {
        "calibration": "self",
        "seed": 2,
        "bits": 4.2,
    }
    table = qsdk_command("inspect", out)[1]
    assert "within 4.2 bits" in table and "int8" in next(row for row in table.splitlines() if "{1}.mlp.up_proj" in row)
    model = qsdk.load_pretrained(out)
    assert model.lm_head.codes is model.model.embed_tokens.codes and model(IDS).logits.isfinite().all()


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_size_holds_for_the_saved_file(qsdk_command, family, tmp_path):
    MODELS[family]().save_pretrained(dense := tmp_path / "dense")
    status, text = qsdk_command("convert", dense, tmp_path / "out", "--size", "1KB")
    least = int(text.split()[-1].replace(",", ""))
    assert status == 1 and "too few" in text
    for size in (least, least + 20_000):
        assert qsdk_command("convert", dense, out := tmp_path / str(size), "--size", size)[0] == 0
        assert size - 9000 < (out / "model.safetensors").stat().st_size <= size


def test_the_commands_name_a_bad_option_and_write_nothing(qsdk_command, folder, tmp_path):
    (tmp_path / "cut.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1,')
    (tmp_path / "odd.jsonl").write_text('{"input_ids": "1 2"}')
    for options, words in (
        (("--calibration", tmp_path / "cut.jsonl"), "line 2 of"),
        (("--calibration", tmp_path / "odd.jsonl"), "a list of whole numbers"),
        (("--calibration", tmp_path / "absent.txt"), "cannot read"),
        (("--bits", 4, "--scheme", "nf4"), "leave out --scheme"),
        (("--bits", 4, "--size", "1GB"), "leave out --size"),
        (("--size", "big"), "is not a size"),
        (("--layer", "mlp"), "PATTERN=SCHEME"),
        (("--layer", "nowhere=int8"), "no such module"),
    ):
        status, text = qsdk_command("convert", folder, tmp_path / "out", *options)
        assert status == 1 and words in text and not (tmp_path / "out").exists()


def test_the_usual_head_scheme_leaves_a_users_layers_alone(qsdk_command, folder, tmp_path):
    assert (
        qsdk_command("convert", folder, tmp_path / "out", "--layer", "down_proj=int6", "--layer", "q_proj=dense")[0]
        == 0
    )
    schemes = {name.split(".")[-1]: w.format.scheme for name, w in qsdk.read_checkpoint(tmp_path / "out").items()}
    assert (schemes["down_proj"], schemes["embed_tokens"]) == ("int6", "int8") and "q_proj" not in schemes
