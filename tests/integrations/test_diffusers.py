import copy

import pytest
import torch

import qsdk
from qsdk._models.packed import packed_layers
from support import dequantized_twin, relative_error

diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(
        8, block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32, **blocks
    )
    return model, {"sample": torch.randn(1, 4, 8, 8), "timestep": 3, "encoder_hidden_states": torch.randn(1, 5, 32)}


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(
        in_channels=8, joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8), **sizes
    )
    inputs = {"hidden_states": (1, 6, 8), "encoder_hidden_states": (1, 5, 32), "pooled_projections": (1, 32)}
    inputs |= {"timestep": (1,), "img_ids": (6, 3), "txt_ids": (5, 3)}
    return model, {name: torch.rand(shape) for name, shape in inputs.items()}


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 32, "freq_dim": 32, "ffn_dim": 32}
    inputs = {"hidden_states": torch.rand(1, 16, 1, 4, 4), "encoder_hidden_states": torch.rand(1, 5, 32)}
    return diffusers.WanTransformer3DModel(num_layers=1, **sizes), inputs | {"timestep": torch.tensor([7])}


def test_a_part_whose_first_parameter_gives_the_dtype_keeps_that_one_dense():
    dense, inputs = wan()
    model = qsdk.quantize_model(copy.deepcopy(dense))
    assert relative_error(model(**inputs)[0], dequantized_twin(dense, model)(**inputs)[0]) < 1e-4


@pytest.fixture(params=[unet, flux])
def case(request):
    """A dense model, and a function that runs one like it."""
    model, inputs = request.param()
    return model.eval(), lambda model: model(**inputs)[0]


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "40KB"}, {"safe_serialization": False}, {"variant": "q"}], ids=str
)
def test_a_model_saves_and_reloads_to_the_bit(case, options, tmp_path):
    dense, run = case
    (model := qsdk.quantize_model(copy.deepcopy(dense))).save_pretrained(tmp_path, **options)
    loaded = type(dense).from_pretrained(tmp_path, variant=options.get("variant"))
    assert torch.equal(run(loaded), run(model)) and len(packed_layers(loaded)) == len(packed_layers(model)) > 10
    assert relative_error(run(model), run(dequantized_twin(dense, model))) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantizing_on_load_agrees_with_quantizing_afterwards(case, dtype, tmp_path):
    (dense := case[0]).save_pretrained(tmp_path)
    on_load = type(dense).from_pretrained(
        tmp_path, torch_dtype=dtype, quantization_config=qsdk.QuantizationConfig("int4")
    )
    afterwards = qsdk.quantize_model(type(dense).from_pretrained(tmp_path, torch_dtype=dtype), "int4")
    torch.testing.assert_close(on_load.state_dict(), afterwards.state_dict(), rtol=0, atol=0)
    assert on_load.dtype == dtype and on_load.num_parameters() == dense.num_parameters()


def test_dequantize_gives_a_plain_model(case, tmp_path):
    dense, run = case
    expected = run(model := qsdk.quantize_model(dense))
    model.dequantize().save_pretrained(tmp_path)
    assert "qsdk" not in (tmp_path / "config.json").read_text().replace(str(tmp_path), "")
    assert relative_error(run(type(dense).from_pretrained(tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("how", ["block_level", "leaf_level", "disk", "sequential", "fused", "layerwise"])
def test_offloading_and_other_savings_change_nothing(case, how, tmp_path):
    import accelerate

    dense, run = case
    expected = run(model := qsdk.quantize_model(dense))
    cpu = torch.device("cpu")
    if how == "sequential":
        accelerate.cpu_offload(model, cpu)
    elif how == "fused":
        model.fuse_qkv_projections()
    elif how == "layerwise":
        model.enable_layerwise_casting(torch.float64, torch.float32)
    else:
        disk = {"offload_to_disk_path": str(tmp_path)} if how == "disk" else {}
        model.enable_group_offload(cpu, offload_type="block_level" if disk else how, num_blocks_per_group=1, **disk)
    with torch.no_grad():
        assert all(relative_error(run(model), expected) < 1e-4 for _ in range(2))


def test_lora_loads_and_fuses_as_on_the_dense_model(case, tmp_path):
    dense, run = case
    base = run(model := qsdk.quantize_model(copy.deepcopy(dense)))
    dequantized_twin(dense, model).add_adapter(
        peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False)
    )
    dense.save_lora_adapter(tmp_path)
    model.load_lora_adapter(tmp_path, prefix=None, use_safetensors=True)
    assert relative_error(run(model), run(dense)) < 1e-4 < relative_error(base, run(dense))
    model.fuse_lora()
    assert relative_error(run(model), run(dense)) < 1e-4
    model.unfuse_lora()
    model.unload_lora()
    assert torch.equal(run(model), base)


@pytest.fixture
def pipeline_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=8, bos_token_id=0, eos_token_id=1, **sizes)
    )
    words = transformers.CLIPTokenizer({"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}, [], model_max_length=8)
    parts = diffusers.AutoencoderKL(block_out_channels=(32,)), text, words, unet()[0], diffusers.DDIMScheduler()
    diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False).save_pretrained(tmp_path / "d")
    return tmp_path / "d"


def draw(pipeline):
    return pipeline("a", num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="pt").images


@pytest.mark.parametrize("way", ["whole", "mapping", "backend"])
def test_a_pipeline_quantizes_saves_offloads_and_takes_lora(way, pipeline_folder, tmp_path):
    config, load = qsdk.QuantizationConfig("int8"), diffusers.DiffusionPipeline.from_pretrained
    if way == "mapping":
        config = diffusers.PipelineQuantizationConfig(quant_mapping={"unet": config, "text_encoder": config})
    elif way == "backend":
        config = diffusers.PipelineQuantizationConfig("qsdk", {"scheme": "int8"}, ["unet", "text_encoder"])
    expected = draw(pipeline := load(pipeline_folder, quantization_config=config))
    assert packed_layers(pipeline.unet) and packed_layers(pipeline.text_encoder)
    assert 0 < relative_error(expected, draw(load(pipeline_folder))) < 0.03
    pipeline.save_pretrained(tmp_path / "packed")
    pipeline = load(tmp_path / "packed").to("cpu")
    assert torch.equal(draw(pipeline), expected)

    (donor := unet()[0]).add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    pipeline.load_lora_weights({f"unet.{name}": t for name, t in peft.get_peft_model_state_dict(donor).items()})
    adapted = draw(pipeline)
    assert relative_error(adapted, expected) > 1e-3
    pipeline.enable_model_cpu_offload(device="cpu")
    assert torch.equal(draw(pipeline), adapted)
