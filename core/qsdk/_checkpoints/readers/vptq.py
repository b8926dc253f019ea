"""VPTQ: indices into tables of vectors that run along N."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Source
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError
from qsdk._spec.format import CodebookFormat, dtype_name
from qsdk._spec.packing import ceil_div, pack_bits

SUFFIXES = (
    "indices", "res_indices", "centroids.weight", "res_centroids.weight", "outlier_indices",
    "outlier_centroids.weight", "perm", "weight_scale", "weight_bias",
)  # fmt: skip
_SIXTEEN_BITS = (torch.int16, torch.uint16, torch.float16)  # unsigned bit patterns, under any of these labels


def read_layer(source: Source, name: str) -> StoredLayer:
    layer = _settings_of(source.settings, name)
    layer.word("vector_quant_dim", among=("out",), default="out")
    n, k, books, width = (layer.integer(key) for key in ("out_features", "in_features", "group_num", "group_size"))
    (outlier_length, length), (outlier_count, count) = _pair(layer, "vector_lens"), _pair(layer, "num_centroids")
    residual_count = _pair(layer, "num_res_centroids")[1]
    outliers = layer.integer("outlier_size", among=range(2**31), default=0) * (outlier_length > 1 and outlier_count > 0)
    if outliers + books * width != k:
        raise CheckpointError(f"{layer.where}: outlier_size + group_num * group_size is not in_features={k}")

    def take_table(suffix: str, books: int, count: int, length: int) -> Stored:
        return source.take_reals(f"{name}.{suffix}.weight", books, count * length, because="the config")

    tables = {"centroids": take_table("centroids", books, count, length)}
    if residual_count > 0:
        tables["residuals"] = take_table("res_centroids", books, residual_count, length)
    if outliers:
        tables["outlier_centroids"] = take_table("outlier_centroids", 1, outlier_count, outlier_length)
    norms = {"column_scales": "weight_scale", "column_offsets": "weight_bias"} if layer.flag("enable_norm") else {}
    reals = {**tables, **{part: source.take_reals(f"{name}.{suffix}", k) for part, suffix in norms.items()}}
    dtypes = {tensor.dtype for tensor in reals.values()}
    format = CodebookFormat(
        shape=(n, k),
        scheme="vptq",
        permuted=layer.flag("enable_perm"),
        value_type=dtype_name(dtypes.pop()) if len(dtypes) == 1 else "float32",
        codebooks=books,
        vector_length=length,
        index_bits=_bits(count),
        residual_bits=_bits(residual_count),
        outlier_columns=outliers,
        outlier_length=outlier_length if outliers else 0,
        outlier_bits=_bits(outlier_count) if outliers else 0,
        normalized=bool(norms),
    )

    def take_unpacked(suffix: str, *shape: int) -> Stored:
        return source.take(f"{name}.{suffix}").expect(shape, *_SIXTEEN_BITS, because="the config")

    vectors, _, words = format.parts["indices"].shape
    packed = layer.flag("is_indice_packed", default=True)
    if packed:
        indices = source.take(f"{name}.indices").expect((books, vectors, words), torch.int32, because="the config")
    else:
        indices = take_unpacked("indices", books, vectors, width)
    residuals = take_unpacked("res_indices", books, vectors, width) if residual_count > 0 and not packed else None
    outlier_indices = take_unpacked("outlier_indices", 1, ceil_div(n, outlier_length), outliers) if outliers else None
    order = source.take(f"{name}.perm").expect((k,), *_SIXTEEN_BITS, torch.int64) if format.permuted else None
    for suffix in SUFFIXES:
        if unused := source.take_if_present(f"{name}.{suffix}"):
            raise unused.error("is in the file, but the config turns it off")

    def read(whole: Window) -> dict[str, Tensor]:
        parts = {part: tensor.read().to(format.parts[part].dtype) for part, tensor in reals.items()}
        for part in tables:  # padded to a power of two, so that no index can point outside
            books, entries, length = format.parts[part].shape
            parts[part] = F.pad(parts[part], (0, entries * length - parts[part].shape[1])).view(books, entries, length)
        if packed:
            parts["indices"] = indices.read().transpose(0, 1)
        else:
            fields = _unsigned(indices, count) | (
                _unsigned(residuals, residual_count) << format.index_bits if residuals else 0
            )
            parts["indices"] = pack_bits(fields, format.index_bits + format.residual_bits)[..., :words].transpose(0, 1)
        if outlier_indices:
            stream = pack_bits(_unsigned(outlier_indices, outlier_count)[0], format.outlier_bits)
            parts["outlier_indices"] = stream[:, : format.parts["outlier_indices"].shape[1]]
        if order:
            parts["permutation"] = _unsigned(order, k)
        return parts

    return StoredLayer(format, read, indices)


def _settings_of(settings: Settings, name: str) -> Settings:
    own, shared = settings.section("config_for_layers"), settings.section("shared_layer_config")
    values = own.raw.get(name) or shared.raw.get(name.rpartition(".")[2])
    if values is None:
        raise CheckpointError(f"{own.where} has no entry for {name}")
    return Settings(values, f"{own.where}.{name}")


def _pair(layer: Settings, key: str) -> tuple[int, int]:
    """The outliers' value and the main one."""
    value = layer.get(key)
    if not (isinstance(value, list) and len(value) == 2 and all(type(v) is int and -1 <= v <= 2**16 for v in value)):
        raise layer.invalid(key, value, "two integers from -1 to 65536")
    return value[0], value[1]


def _bits(count: int) -> int:
    return max(1, (count - 1).bit_length()) if count > 0 else 0


def _unsigned(tensor: Stored, limit: int) -> Tensor:
    values = tensor.read()
    if values.dtype in _SIXTEEN_BITS:
        values = values.view(torch.int16).int() & 0xFFFF
    if values.min() < 0 or values.max() >= limit:
        raise tensor.error(f"holds an index outside 0 to {limit - 1}")
    return values.int()
