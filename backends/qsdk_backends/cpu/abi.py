"""The structures of native/abi.h, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p

# `Operation`
DEQUANTIZE, PRODUCT, BACKWARD, EXPERTS, DECODE, ROWS, MOVES, FIT, ROUND, WRITE_CACHE, ATTEND, ADVANCE = range(12)
NORM, SCALE, ATTENTION, DELTA_RULE, FEED_FORWARD = range(5)  # `Kind`
REALS = ("float32", "bfloat16", "float16", "e8m0")  # `Type`, in order
INT8 = len(REALS)  # the `Type` after those
PARTS = 8


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Call(Structure):
    _fields_ = (
        *_each(c_int64, "isa n k bits group_size super_size zero_point"),
        *_each(c_int64, "codebooks vector_length index_bits residual_bits outlier_columns outlier_length outlier_bits"),
        *_each(c_int64, "scale_type int8_inputs present operation type rows"),
        ("bias", c_void_p),
        ("tensors", c_void_p * PARTS),
        *_each(c_int64, "float_codes float_scales signs"),
        ("points", c_void_p),
        *_each(c_int64, "invariant threads"),
        *_each(c_void_p, "x out"),
    )


class Stack(Structure):
    _fields_ = (("experts", c_int64), ("strides", c_int64 * PARTS), ("sharing", c_int64), ("chosen", c_void_p))


class Rounding(Structure):
    _fields_ = (
        *_each(c_void_p, "carried carry prices wide_scales wide_offsets trials"),
        *_each(c_int64, "trial_count even_signs"),
        *_each(c_double, "least most largest"),
        *_each(c_void_p, "scales offsets codes"),
    )


class Norm(Structure):
    _fields_ = (("weight", c_void_p), *_each(c_double, "epsilon offset"))


class Projection(Structure):
    _fields_ = (("call", Call), ("stack", Stack), ("dense", c_int64), ("scale", c_double), ("norm", Norm))


class Gate(Structure):
    _fields_ = (*_each(c_double, "slope cubic limit offset"), ("interleaved", c_int64))


class Network(Structure):
    _fields_ = (("inputs", Projection * 4), ("output", Projection), ("gate", Gate))


class Rope(Structure):
    _fields_ = (*_each(c_void_p, "frequencies long_frequencies"), ("count", c_int64), ("scale", c_double))


class Cache(Structure):
    _fields_ = (
        ("memory", c_void_p),
        *_each(c_int64, "type table heads key_heads size window"),
        *_each(c_double, "scale softcap"),
        ("sinks", c_void_p),
    )


class State(Structure):
    _fields_ = (
        ("memory", c_void_p),
        *_each(c_int64, "heads key_heads key_size size taps"),
        *_each(c_void_p, "convolution log_rates time_biases"),
    )


class Latent(Structure):
    _fields_ = (("norm", Norm), *_each(Projection, "keys values queries"), ("interleaved", c_int64))


class Routing(Structure):
    _fields_ = (
        *_each(Projection, "router shared_gate"),
        ("shared", Network),
        *_each(c_int64, "top normalized sigmoid groups top_groups"),
        *_each(c_void_p, "bias gains"),
        *_each(Norm, "router_norm shared_norm post_norm"),
    )


class Step(Structure):
    _fields_ = (
        ("kind", c_int64),
        *_each(Norm, "norm post_norm"),
        ("main", Network),
        ("cache", Cache),
        ("rope", c_int64),
        *_each(Norm, "query_norm key_norm value_norm"),
        *_each(c_int64, "gated shares query_period"),
        ("query_gain", c_double),
        ("latent", Latent),
        ("state", State),
        ("routing", Routing),
        ("layer_input", c_int64),
    )


class Embedding(Structure):
    _fields_ = (("table", Projection), ("scale", c_double))


class Decoder(Structure):
    _fields_ = (
        *_each(Embedding, "embedding layer_embedding"),
        *_each(Projection, "head layer_projection"),
        ("layer_norm", Norm),
        ("softcap", c_double),
        *_each(c_void_p, "steps ropes"),
        *_each(c_int64, "step_count remembering_steps rope_count layer_input_size"),
    )


class Batch(Structure):
    _fields_ = (
        *_each(c_void_p, "tokens positions sequences long_rope starts wanted tables carries snapshots"),
        *_each(c_int64, "sequence_count wanted_count width"),
    )


class Pass(Structure):
    _fields_ = (("call", Call), ("batch", Batch), *_each(c_void_p, "decoder cache state"), ("others", c_void_p * 2))
