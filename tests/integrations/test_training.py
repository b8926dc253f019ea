"""Trainer, trl, peft's helpers and torch's own utilities, on a quantized model."""

import copy

import pytest
import torch
from torch.optim import swa_utils

import qsdk
from qsdk._models.packed import packed_layers
from support import SMOLLM, downloads, tiny_llama
from writers import gptq, save_model

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
IDS = torch.arange(3, 35).view(2, 16)
QUIET = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "bf16": False}


def trainer(model, folder, **options):
    settings = transformers.TrainingArguments(folder, **{"max_steps": 4, "learning_rate": 1e-2, **QUIET, **options})
    return transformers.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])


@pytest.mark.parametrize("options", [{}, {"embeddings": True}], ids=str)
def test_parameters_are_counted_as_the_dense_models(options):
    packed = qsdk.quantize_model(copy.deepcopy(dense := tiny_llama(tied=True)), **options)
    assert packed.num_parameters() == dense.num_parameters()
    assert packed.num_parameters(exclude_embeddings=True) == dense.num_parameters(exclude_embeddings=True)
    counts = {peft.get_peft_model(m, peft.LoraConfig()).get_nb_trainable_parameters() for m in (dense, packed)}
    assert len(counts) == 1


def test_preparing_for_kbit_training_turns_checkpointing_on():
    model = peft.prepare_model_for_kbit_training(qsdk.quantize_model(tiny_llama(dtype=torch.bfloat16)))
    assert model.is_gradient_checkpointing and not any(p.requires_grad for p in model.parameters())
    assert model(IDS).logits.dtype == torch.float32


def test_trainer_says_that_without_an_adapter_little_trains(tmp_path):
    with pytest.warns(UserWarning, match="quantized layers are frozen"):
        trainer(qsdk.quantize_model(tiny_llama()), tmp_path)


@pytest.mark.parametrize("adapter", [True, False])
def test_trainer_resumes_where_it_stopped(adapter, tmp_path):
    def build():
        torch.manual_seed(0)
        model = qsdk.quantize_model(tiny_llama(tied=True))
        return peft.get_peft_model(model, peft.LoraConfig()) if adapter else model

    start = (whole := build())(IDS, labels=IDS).loss
    trainer(whole, tmp_path, save_steps=2).train()
    trainer(resumed := build(), tmp_path).train(str(tmp_path / "checkpoint-2"))
    assert whole(IDS, labels=IDS).loss < start - 0.01
    torch.testing.assert_close(resumed(IDS).logits, whole(IDS).logits)


def test_both_matrices_of_a_task_head_learn():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(vocab_size=50, **sizes))
    for skip in (None, []):
        adapted = peft.get_peft_model(
            qsdk.quantize_model(copy.deepcopy(model), skip=skip), peft.LoraConfig(task_type="SEQ_CLS")
        )
        adapted(IDS, labels=torch.tensor([0, 1])).loss.backward()
        head = adapted.classifier.modules_to_save["default"]
        assert head.dense.weight.grad.any() and head.out_proj.weight.grad.any()


def test_labels_ask_for_a_classifier_with_a_fresh_dense_head(tmp_path):
    save_model(tmp_path / "packed", gptq)
    tiny_llama().save_pretrained(tmp_path / "dense")
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    for name, options in (("packed", {}), ("dense", {"quantization_config": bits})):
        model = qsdk.load_pretrained(tmp_path / name, num_labels=3, pad_token_id=0, **options)
        model(IDS, labels=torch.tensor([0, 2])).loss.backward()
        assert model.score.weight.grad.shape == (3, 64) and model.score.weight.std() > 0 and packed_layers(model)


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_get_rows_that_train_and_are_saved(tied, tmp_path):
    model = qsdk.quantize_model(tiny_llama(tied), embeddings=True, skip=[])
    before = model(IDS).logits
    with pytest.warns(UserWarning, match="resized"):
        model.resize_token_embeddings(208)
    torch.testing.assert_close(model(IDS).logits[..., :200], before)
    assert model.lm_head.weight.requires_grad and (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path)
    assert torch.equal(qsdk.load_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
        {"use_buffers": True},
    ],
)
def test_the_average_of_a_model_that_never_changes_is_that_model(options):
    average = swa_utils.AveragedModel(model := qsdk.quantize_model(tiny_llama()), **options)
    for _ in range(3):
        average.update_parameters(model)
    torch.testing.assert_close(average(IDS).logits, model(IDS).logits)


def test_arithmetic_on_every_parameter_is_caught():
    model = qsdk.quantize_model(tiny_llama())
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    with pytest.raises(qsdk.QsdkError):
        model(IDS)


@downloads
@pytest.mark.slow
def test_qlora_through_trl_is_still_learned_after_a_merge_and_a_reload(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    text = "The harbour of Quillon freezes in March, and its ferries then run on skates."
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    model = qsdk.load_pretrained(SMOLLM, torch.float32, quantize="nf4")
    start = model(ids, labels=ids).loss.item()
    settings = trl.SFTConfig(tmp_path / "run", max_steps=4, learning_rate=1e-3, **QUIET)
    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    run = trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_dict({"text": [text]}), peft_config=lora)
    run.train()
    trained = run.model.eval()(ids, labels=ids).loss.item()
    run.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    reloaded = qsdk.load_pretrained(tmp_path / "merged")(ids, labels=ids).loss.item()
    assert trained < start - 0.2 and start - reloaded > 0.99 * (start - trained)
