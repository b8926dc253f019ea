"""Writes small checkpoints in other libraries' formats, with Python integers and none of qsdk's packing.

Each writer takes (n, k) and returns a layer's tensors, the quantization_config, and the dense weight.
"""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from support import tiny_llama


def stream(fields, bits):
    """[..., L] -> int32 [..., ceil(L * bits / 32)], low bits first."""
    size = -(-fields.shape[-1] * bits // 32) * 4
    numbers = [sum(v << (i * bits) for i, v in enumerate(row)) for row in fields.reshape(-1, fields.shape[-1]).tolist()]
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).view(*fields.shape[:-1], -1).clone()


def text(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def integers(n, k, bits, group, symmetric=False, scattered=False):
    group = k if group == -1 else group
    count = -(-k // group)
    codes = torch.randint(0, 2**bits, (n, k))
    zeros = torch.full((n, count), 2 ** (bits - 1)) if symmetric else torch.randint(0, 2**bits, (n, count))
    scales = ((0.5 + torch.rand(n, count)) * 0.1 / 2**bits).half()
    owners = (torch.randperm(k) if scattered else torch.arange(k)) // group
    return codes, zeros, scales, owners, (codes - zeros[:, owners]) * scales.float()[:, owners]


def gptq(n, k, bits=4, group=32, version=1, symmetric=False, scattered=False):
    codes, zeros, scales, owners, dense = integers(n, k, bits, group, symmetric, scattered)
    packed = stream(zeros.T, bits)
    if version == 1:
        packed = stream((zeros.T - 1) % 8, 3) if bits == 3 else packed - stream(torch.ones(32).long(), bits)[0]
    tensors = {"qweight": stream(codes, bits).T, "qzeros": packed, "scales": scales.T, "g_idx": owners.int()}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": scattered}
    return tensors, config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}), dense


def awq(n, k, version="gemm", group=32):
    codes, zeros, scales, owners, dense = integers(n, k, 4, group)
    padded = [torch.nn.functional.pad(t, (0, -t.shape[1] % 32)) for t in (zeros, scales)]
    if version == "gemm":
        order = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": stream(codes[order].T, 4), "qzeros": stream(zeros[order].T, 4), "scales": scales.T}
    elif version == "gemv":
        tensors = {"qweight": stream(codes, 4), "qzeros": stream(padded[0], 4), "scales": padded[1]}
    else:
        row, column = torch.meshgrid(torch.arange(n), torch.arange(k), indexing="ij")
        j = column % 32
        place = (
            256 * (column // 64) + 64 * (row % 4) + 32 * (column // 32 % 2) + 8 * (j // 2 % 4) + 4 * (j % 2) + j // 8
        )
        nibbles = torch.zeros(n // 4, 4 * k).long().index_put((row // 4, place), codes)
        offsets = -padded[0] * padded[1]
        tensors = {"qweight": stream(nibbles, 4).view(torch.int16), "qzeros": offsets.T, "scales": padded[1].T}
        dense = codes * scales.float()[:, owners] + offsets.float()[:, owners]
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": group, "version": version}, dense


def bitsandbytes(n, k, block=64, nested=False, storage=torch.uint8):
    codes, table = torch.randint(0, 16, (n * k + n * k % 2,)), torch.linspace(-1, 1, 16) ** 3
    blocks = -(-n * k // block)
    state = {"quant_type": "nf4", "blocksize": block, "dtype": "float16", "shape": [n, k]}
    scales = torch.rand(blocks) / 10
    tensors = {"weight.absmax": scales, "weight.quant_map": table}
    if nested:
        small, wide, levels = (
            torch.randint(0, 256, (blocks,)),
            torch.rand(-(-blocks // 256)) / 20,
            torch.linspace(-1, 1, 256),
        )
        tensors |= {"weight.absmax": small.byte(), "weight.nested_absmax": wide, "weight.nested_quant_map": levels}
        state |= {"nested_blocksize": 256, "nested_offset": 0.05}
        scales = levels[small] * wide[torch.arange(blocks) // 256] + 0.05
    tensors["weight"] = (codes[0::2] * 16 + codes[1::2]).byte().view(storage)[:, None]
    tensors["weight.quant_state.bitsandbytes__nf4"] = text(state)
    dense = (table[codes[: n * k]] * scales[torch.arange(n * k) // block]).view(n, k)
    return tensors, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, dense


def compressed_tensors(n, k, bits=4, group=32, symmetric=False, scattered=False):
    codes, zeros, scales, owners, dense = integers(n, k, bits, group, symmetric, scattered)
    tensors = {"weight_packed": stream(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    tensors |= {} if symmetric else {"weight_zero_point": stream(zeros.T, bits).T}
    tensors |= {"weight_g_idx": owners.int()} if scattered else {}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric}
    weights |= (
        {"strategy": "channel", "group_size": None} if group == -1 else {"strategy": "group", "group_size": group}
    )
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return tensors, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}, dense


def blocks_of(n, k, block, dtype=torch.float32):
    """Random scales, and the same for each weight."""
    height, width = (side or max(n, k) for side in block)
    scales = ((0.5 + torch.rand(-(-n // height), -(-k // width))) / 2000).to(dtype)
    return scales, scales.float()[torch.arange(n) // height][:, torch.arange(k) // width]


def e4m3(*shape, signed=True):
    """Any number, subnormal ones too."""
    return (torch.randint(0, 127, shape) + 128 * torch.randint(0, 1 + signed, shape)).byte().view(torch.float8_e4m3fn)


def e2m1(n, k):
    codes, sizes = torch.randint(0, 16, (n, k)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), torch.cat([sizes, -sizes])[codes]


def fp8(n, k, block=(128, 128), dtype=torch.float32):
    codes, (scales, each) = e4m3(n, k), blocks_of(n, k, block or (0, 0), dtype)
    tensors = (
        {"weight_scale_inv": scales} if block else {"weight_scale": scales.view(()), "input_scale": torch.ones(())}
    )
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return tensors | {"weight": codes}, config, codes.float() * each


def compressed_bytes(n, k, kind="float", block=(1, 0), bits=8, symmetric=True):
    """A side of 0 is the whole."""
    codes = e4m3(n, k) if kind == "float" else torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (n, k)).char()
    (scales, each), zeros = (
        blocks_of(n, k, block, torch.bfloat16),
        torch.randint(-8, 8, (n, 1)).char() * (not symmetric),
    )
    strategy = "block" if block[0] > 1 else "group" if block[1] else "channel" if block[0] else "tensor"
    tensors = {"weight": codes, "weight_scale": scales.view(1) if strategy == "tensor" else scales}
    tensors |= {"input_scale": torch.ones(1)} | ({} if symmetric else {"weight_zero_point": zeros})
    weights = {"num_bits": bits, "type": kind, "symmetric": symmetric, "strategy": strategy}
    weights |= {"block_structure": block} if strategy == "block" else {"group_size": block[1] or None}
    group = {"weights": weights, "input_activations": {"num_bits": 8}, "format": f"{kind}-quantized"}
    config = {"quant_method": "compressed-tensors", "format": group["format"], "config_groups": {kind: group}}
    return tensors, config, (codes.float() - zeros) * each


def compressed_fp4(n, k, kind="nvfp4"):
    (codes, values), size = e2m1(n, k), 16 if kind == "nvfp4" else 32
    scales = e4m3(n, k // size, signed=False) if kind == "nvfp4" else torch.randint(118, 123, (n, k // size)).byte()
    factors = scales.float() / 4096 if kind == "nvfp4" else 2.0 ** (scales.float() - 127)
    tensors = {"weight_packed": codes, "weight_scale": scales}
    tensors |= {"weight_global_scale": torch.tensor([4096.0])} if kind == "nvfp4" else {}
    weights = {
        "num_bits": 4,
        "type": "float",
        "group_size": size,
        "strategy": "tensor_group" if size == 16 else "group",
    }
    group = {"weights": weights, "format": f"{kind}-pack-quantized"}
    config = {"quant_method": "compressed-tensors", "format": group["format"], "config_groups": {kind: group}}
    return tensors, config, values * factors.repeat_interleave(size, 1)


def modelopt(n, k, algorithm="NVFP4"):
    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    if "NVFP4" in algorithm:
        tensors, _, dense = compressed_fp4(n, k)
        own = {"weight": tensors["weight_packed"], "weight_scale_2": torch.tensor(1 / 4096), "k_scale": torch.ones(())}
        return own | {"weight_scale": tensors["weight_scale"]}, config, dense
    codes, (scales, each) = e4m3(n, k), blocks_of(n, k, (int(algorithm != "FP8"), 0))
    return {"weight": codes, "weight_scale": scales.squeeze()}, config, codes.float() * each


def mlx(n, k, bits=4, group=32):
    codes, (scales, biases) = torch.randint(0, 2**bits, (n, k)), (torch.randn(2, n, k // group) / 10).half()
    scales = scales / 2**bits
    tensors = {"weight": stream(codes, bits).view(torch.uint32), "scales": scales, "biases": biases.clone()}
    dense = codes * scales.float().repeat_interleave(group, 1) + biases.float().repeat_interleave(group, 1)
    return tensors, {"bits": bits, "group_size": group}, dense


def llm_int8(n, k):
    codes, peaks = torch.randint(-127, 128, (n, k)).char(), torch.rand(n) / 10
    tensors = {"weight": codes, "SCB": peaks, "weight_format": torch.tensor(0).byte()}
    return tensors, {"quant_method": "bitsandbytes", "load_in_8bit": True}, codes * (peaks[:, None] / 127)


def auto_round(n, k, bits=4, group=32, symmetric=True):
    tensors, _, dense = gptq(n, k, bits, group, symmetric=True) if symmetric else awq(n, k, group=group)
    tensors = {name: -tensor if name == "scales" else tensor for name, tensor in tensors.items() if name != "g_idx"}
    config = {"quant_method": "auto-round", "bits": bits, "group_size": group, "sym": symmetric, "data_type": "int"}
    return tensors, config | {"packing_format": f"auto_round:auto_{'gptq' if symmetric else 'awq'}"}, -dense


def torchao(n, k, bits=4, group=32):
    codes, zeros, scales, _, dense = integers(n, k, bits, group)
    half = 2 ** (bits - 1)
    tensors = {
        "_weight_qdata": (codes - half).char(),
        "_weight_zero_point": (zeros - half).char(),
        "_weight_scale": scales,
    }
    data = {"block_size": [1, group], "target_dtype": {"_data": f"int{bits}"}}
    tensors["weight"] = json.dumps({"_type": "IntxUnpackedToInt8Tensor", "_data": data})
    return tensors, {"quant_method": "torchao"}, dense


def vptq(n, k, length=6, count=256, residual=16, books=2, outliers=4, packed=True):
    width, rows = (k - outliers) // books, -(-n // length)
    main, rest = torch.randint(0, count, (books, rows, width)), torch.randint(0, residual, (books, rows, width))
    tables = [torch.randn(books, size, length).half() / 30 for size in (count, residual)]
    picks, extra = torch.randint(0, 8, (1, -(-n // 4), outliers)), torch.randn(1, 8, 4).half() / 30
    order, scale, offset = torch.randperm(k), torch.rand(k).half(), torch.randn(k).half() / 100
    columns = [extra[0, picks[0, :, j]].flatten()[:n].float() for j in range(outliers)]
    for book in range(books):
        for j in range(width):
            columns.append(
                (tables[0][book, main[book, :, j]].float() + tables[1][book, rest[book, :, j]]).flatten()[:n]
            )
    dense = torch.stack(columns, 1)[:, order.argsort()] * scale + offset
    bits = (count - 1).bit_length(), (residual - 1).bit_length()
    tensors = {"centroids.weight": tables[0].flatten(1), "res_centroids.weight": tables[1].flatten(1)}
    tensors |= (
        {"indices": stream(main + (rest << bits[0]), sum(bits))}
        if packed
        else {"indices": main.short(), "res_indices": rest.short()}
    )
    tensors |= {"outlier_centroids.weight": extra.flatten(1), "outlier_indices": picks.short().view(torch.float16)}
    tensors |= {"perm": order.short(), "weight_scale": scale, "weight_bias": offset}
    layer = {"in_features": k, "out_features": n, "vector_lens": [4, length], "num_centroids": [8, count]}
    layer |= {"num_res_centroids": [-1, residual], "group_num": books, "group_size": width, "outlier_size": outliers}
    layer |= {"enable_perm": True, "enable_norm": True, "is_indice_packed": packed}
    return tensors, {"quant_method": "vptq", "config_for_layers": layer}, dense


def save(folder, layers, config=None, dense=None):
    """`layers` maps module names to what a writer returned."""
    tensors, metadata, settings = dict(dense or {}), {"format": "pt"}, list(layers.values())[-1][1]
    for name, (parts, _, _) in layers.items():
        tensors |= {f"{name}.{key}": value.contiguous() for key, value in parts.items() if not isinstance(value, str)}
        metadata |= {f"{name}.{key}": value for key, value in parts.items() if isinstance(value, str)}
    if "config_for_layers" in settings:
        settings = settings | {
            "config_for_layers": {name: layer[1]["config_for_layers"] for name, layer in layers.items()}
        }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata)
    (folder / "config.json").write_text(json.dumps({**(config or {}), "quantization_config": settings}, indent=1))
    return folder


def save_model(folder, writer, sizes=(), **options):
    """Returns the dense model that the checkpoint stands for."""
    model, layers = tiny_llama(**{"intermediate_size": 128, "num_hidden_layers": 1, **dict(sizes)}), {}
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            layers[name] = writer(*module.weight.shape, **options)
            module.weight.data = layers[name][2]
    dense = {key: value for key, value in model.state_dict().items() if key.removesuffix(".weight") not in layers}
    save(folder, layers, json.loads(model.config.to_json_string()), dense)
    return model


def save_gguf(file, model, kind="Q8_0", extra=None, keys=None, **limits):
    """Quantizes `model` with the gguf package, and gives it the dequantized weights."""
    import gguf

    config, kind = model.config, gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(file, config.model_type, **limits)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size := model.model.layers[0].self_attn.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for key, value in {"tokenizer.ggml.tokens": [f"t{i}" for i in range(8)], **(keys or {})}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        data, raw = parameter.detach().numpy(), kind if parameter.dim() == 2 else None
        if raw:
            data = gguf.quantize(data, kind)
            parameter.data = torch.from_numpy(gguf.dequantize(data, kind).copy())
        if config.model_type == "llama" and ("q_proj" in key or "k_proj" in key):
            data = data.reshape(-1, 2, size // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(
            names.get_name(key, try_suffixes=(".weight", ".bias")), np.ascontiguousarray(data), raw_dtype=raw
        )
    for name, data in (extra or {}).items():
        writer.add_tensor(name, data.numpy())
    return finish_gguf(writer, file)


def rewrite_gguf(source, folder, keys=None, tensors=None, kind=None):
    """A copy with some keys and tensors replaced, or by None removed. Keys come without the architecture's prefix."""
    import gguf

    reader = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    family, tensors = values["general.architecture"], tensors or {}
    values |= {k if k.startswith(("general", "tokenizer")) else f"{family}.{k}": v for k, v in (keys or {}).items()}
    writer = gguf.GGUFWriter(folder / source.name, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in (tensor for tensor in reader.tensors if tensor.name not in tensors):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, data in tensors.items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kind)
    return finish_gguf(writer, folder / source.name)


def finish_gguf(writer, file):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


WRITERS = [gptq, awq, bitsandbytes, compressed_tensors, torchao, vptq]


def save_experts_apart(folder, model, writer):
    """Each expert as three quantized layers, under the names that real files have. Gives `model` their values."""
    mixtral, layers = model.config.model_type == "mixtral", {}
    block, leaves = (
        ("block_sparse_moe", ("w1", "w3", "w2")) if mixtral else ("mlp", ("gate_proj", "up_proj", "down_proj"))
    )
    for number, layer in enumerate(model.model.layers):
        for index, (gate_up, down) in enumerate(zip(*(p.data for p in layer.mlp.experts.parameters()), strict=True)):
            for leaf, matrix in zip(leaves, (*gate_up.chunk(2), down), strict=True):
                written = layers[f"model.layers.{number}.{block}.experts.{index}.{leaf}"] = writer(*matrix.shape)
                matrix.copy_(written[2])
    dense = {name.replace("mlp", block): t for name, t in model.state_dict().items() if "experts" not in name}
    save(folder, layers, model.config.to_dict(), dense)
    return model


def save_mxfp4(folder, model):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 3:
            count, k, n = tensor.shape
            blocks = tensors[f"{name}_blocks"] = torch.randint(0, 256, (count, n, k // 32, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 124, (count, n, k // 32), dtype=torch.uint8)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            tensors[name] = tensor
    save(folder, {"": ({}, {"quant_method": "mxfp4"}, None)}, model.config.to_dict(), tensors)
    return model
