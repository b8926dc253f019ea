import itertools

import numpy as np
import pytest
import torch

import qsdk
import writers
from qsdk._checkpoints.files import weights_at
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS, Record, block_layer
from qsdk._checkpoints.reading import open_checkpoint
from qsdk._checkpoints.stored import in_file
from qsdk._spec.slicing import COLUMNS, OUTPUTS
from qsdk.backend import LATTICES
from qsdk.nn import QuantizedLinear
from support import relative_error
from writers import awq, bitsandbytes, compressed_tensors, gptq, save, save_gguf, torchao, vptq

IDS = torch.arange(24).view(2, 12)
LAYERS = [
    *(
        (gptq, 96, 160, {"bits": b, "version": v, "scattered": s})
        for b in (2, 3, 4, 8)
        for v, s in ((1, True), (2, False))
    ),
    (gptq, 32, 96, {"group": -1, "symmetric": True}),
    (gptq, 32, 96, {"group": 64, "scattered": True}),
    *((awq, 72, 256, {"version": v, "group": g}) for v in ("gemm", "gemv", "gemv_fast") for g in (32, 128, -1)),
    *(
        (bitsandbytes, n, k, {"block": block})
        for n, k, block in ((8, 128, 64), (70, 96, 64), (5, 33, 64), (64, 64, 4096))
    ),
    (bitsandbytes, 200, 4104, {"nested": True, "storage": torch.bfloat16}),
    *((compressed_tensors, 70, 100, {"bits": b, "symmetric": b == 8, "scattered": b == 4}) for b in (2, 3, 4, 6, 8)),
    (compressed_tensors, 9, 40, {"group": -1}),
    *((torchao, 70, 96, {"bits": b}) for b in (2, 3, 4, 5, 8)),
    *((writers.fp8, 130, 200, {"block": block}) for block in ((128, 128), (64, 32), (1, 16), None)),
    (writers.fp8, 5, 33, {"dtype": torch.bfloat16}),
    *((writers.compressed_bytes, 70, 104, {"block": block}) for block in ((0, 0), (1, 0), (1, 32), (32, 64))),
    *((writers.compressed_bytes, 70, 104, {"kind": "int", "symmetric": way}) for way in (True, False)),
    (writers.compressed_bytes, 70, 104, {"kind": "int", "bits": 4, "block": (1, 32)}),
    *((writers.compressed_fp4, 70, k, {"kind": kind}) for kind, k in (("nvfp4", 48), ("nvfp4", 256), ("mxfp4", 160))),
    *((writers.modelopt, 70, 144, {"algorithm": name}) for name in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4")),
    *((writers.mlx, 70, 384, {"bits": b, "group": g}) for b, g in ((2, 32), (3, 64), (5, 128), (6, 64), (8, 32))),
    (writers.llm_int8, 70, 100, {}),
    *((writers.auto_round, 32, 160, {"bits": b, "group": g}) for b, g in ((2, 64), (4, 128), (8, -1))),
    (writers.auto_round, 32, 160, {"symmetric": False, "group": 64}),
    (vptq, 70, 52, {}),
    (vptq, 70, 52, {"packed": False, "count": 65536, "residual": 5}),
    (vptq, 130, 20, {"length": 16, "count": 65536, "residual": 65536, "books": 1}),
]


@pytest.mark.parametrize(
    ("writer", "n", "k", "options"), LAYERS, ids=lambda value: getattr(value, "__name__", str(value))
)
def test_a_layer_reads_back_exactly(writer, n, k, options, tmp_path, backend):
    layer = writer(n, k, **options)
    weight = qsdk.read_checkpoint(save(tmp_path, {"proj": layer}))["proj"]
    assert torch.equal(qsdk.dequantize(weight, torch.float32), layer[2])
    if writer is not vptq:
        assert_pieces_read_alone(open_checkpoint(weights_at(tmp_path)).layers["proj"])
        ours = QuantizedLinear.from_qweight(weight).state_dict(), {"quant_method": "qsdk"}, None
        assert_pieces_read_alone(open_checkpoint(weights_at(save(tmp_path / "ours", {"proj": ours}))).layers["proj"])


def assert_pieces_read_alone(layer):
    """As tensor parallelism reads them."""
    whole = qsdk.dequantize(layer.load(torch.float32))
    for dim, length in zip((OUTPUTS, COLUMNS), whole.shape, strict=True):
        cuts = sorted({0, length // 3, length // 2, min(64, length), min(256, length), length})
        for span in itertools.starmap(range, itertools.pairwise(cuts)):
            piece, columns = layer.load_piece(span, dim)
            expected = whole.narrow(dim, span.start, len(span)) if columns is None else whole[:, columns]
            assert torch.equal(qsdk.dequantize(piece), expected)


@pytest.mark.parametrize(("label", "expected"), [("gptq", 0.0), ("gptq_v2", 0.5)])
def test_the_two_gptq_versions_read_their_zeros_differently(label, expected, tmp_path):
    tensors = {"qweight": torch.full((1, 8), -0x77777778), "qzeros": torch.full((1, 1), 0x77777777)}
    tensors = {name: tensor.int() for name, tensor in tensors.items()} | {"scales": torch.full((1, 8), 0.5).half()}
    config = {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": label}
    weight = qsdk.read_checkpoint(save(tmp_path, {"proj": (tensors, config, None)}))["proj"]
    assert (qsdk.dequantize(weight) == expected).all()


def test_act_order_gives_each_column_its_own_groups_scale(tmp_path):
    tensors = {"qweight": torch.full((1, 4), 0x7F7F8181).int(), "qzeros": torch.full((2, 1), 0x7F7F7F7F).int()}
    tensors |= {"scales": torch.tensor([[1.0] * 4, [10.0] * 4]).half(), "g_idx": torch.tensor([1, 0, 1, 0]).int()}
    config = {"quant_method": "gptq", "bits": 8, "group_size": 2, "desc_act": True}
    weight = qsdk.read_checkpoint(save(tmp_path, {"proj": (tensors, config, None)}))["proj"]
    assert qsdk.dequantize(weight)[0].tolist() == [10, 1, -10, -1]


def test_gptq_reads_settings_that_differ_by_layer(tmp_path):
    layers = {"a": gptq(32, 128, bits=8, group=64), "b": gptq(32, 128)}
    layers["b"][1]["dynamic"] = {"+:a": {"bits": 8, "group_size": 64}}
    for name, weight in qsdk.read_checkpoint(save(tmp_path, layers)).items():
        assert torch.equal(qsdk.dequantize(weight, torch.float32), layers[name][2])


@pytest.mark.parametrize("group", [32, 64, 128])
def test_llm_awq_has_its_group_size_worked_out(group, tmp_path):
    tensors, _, dense = awq(16, 256, "gemv_fast", group)
    tensors["scaled_zeros"] = tensors.pop("qzeros")
    torch.save({f"proj.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.pt")
    weight = qsdk.read_checkpoint(tmp_path / "model.pt")["proj"]
    assert weight.format.group_size == group and torch.equal(qsdk.dequantize(weight, torch.float32), dense)


@pytest.mark.parametrize("kind", BLOCKS, ids=lambda kind: BLOCKS[kind].name)
def test_each_gguf_type_decodes_as_the_gguf_package_does(kind, tmp_path, backend):
    gguf = pytest.importorskip("gguf")
    block, file, reference = BLOCKS[kind], tmp_path / "blocks", gguf.GGMLQuantizationType(kind)
    assert (reference.name, *gguf.GGML_QUANT_SIZES[reference]) == (block.name, block.type.values, block.type.size)
    data = np.random.default_rng(0).integers(0, 256, (2000, block.type.size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(data, reference)).max(1)
    data = data[(peaks > 1e-3) & (peaks < 1e3)][:140].reshape(70, -1)
    file.write_bytes(data.tobytes())
    tensor = in_file(file, "t", (70, 2, block.type.size), torch.uint8, 0, data.size)
    weight = block_layer(Record(tensor, kind), None).load(torch.float32)
    assert_pieces_read_alone(block_layer(Record(tensor, kind), torch.arange(70).view(-1, 2, 5).mT.flatten()))
    assert_pieces_read_alone(block_layer(Record(tensor.as_bytes(140, 1, block.type.size), kind), None))
    assert torch.equal(qsdk.dequantize(weight), torch.from_numpy(gguf.dequantize(data, reference)))


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS.values() if block.type.lattice], ids=lambda block: block.name
)
def test_every_point_of_a_lattice_is_the_gguf_packages_and_costs_little_more(block):
    theirs = getattr(pytest.importorskip("gguf").quants, block.name)
    theirs.init_grid()
    grid, lattice = theirs.grid[0, 0], LATTICES[block.type.lattice]
    codes = np.array(lattice.points[: len(grid)])[:, None] >> 4 * np.arange(lattice.length) & 15
    assert np.array_equal(np.unique(grid)[codes], grid)
    assert 4 * lattice.words + 128 / block.type.group_size + 2 < 1.09 * block.type.size


def randomized(model):
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (0.1 if parameter.dim() == 2 else 0.5)
    return model


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_a_gguf_model_with_biases_a_tied_head_and_shards_loads(family, tmp_path):
    pytest.importorskip("gguf")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_hidden_layers=2, vocab_size=50, tie_word_embeddings=True, attention_bias=family == "Llama"
    )
    dense = randomized(transformers.AutoModelForCausalLM.from_config(config).eval())
    save_gguf(tmp_path / "m.gguf", dense, "Q4_1", split_max_tensors=12)
    model = qsdk.load_pretrained(tmp_path)
    assert model.lm_head.codes is model.model.embed_tokens.codes
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 1e-5
    next(tmp_path.glob("m-00002*")).unlink()
    with pytest.raises(FileNotFoundError, match="m-00002"):
        qsdk.load_pretrained(tmp_path)
