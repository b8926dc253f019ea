"""The structures of native/abi.h, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p

DEQUANTIZE, PRODUCT, BACKWARD, EXPERTS, STEPS, ROWS, MOVES, FIT = range(8)  # `Operation`
REALS = ("float32", "bfloat16", "float16", "e8m0")  # `Type`, in order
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
        ("threads", c_int64),
        *_each(c_void_p, "x out"),
    )


class Stack(Structure):
    _fields_ = (("experts", c_int64), ("strides", c_int64 * PARTS), ("sharing", c_int64), ("chosen", c_void_p))


class Projection(Structure):
    _fields_ = (("call", Call), ("stack", Stack))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), *_each(c_double, "epsilon offset"))


class Dense(Structure):
    _fields_ = (*_each(c_void_p, "weight bias"), ("n", c_int64))


class Gate(Structure):
    _fields_ = (*_each(c_double, "slope cubic limit offset"), ("interleaved", c_int64))


class Network(Structure):
    _fields_ = (("inputs", Projection * 3), ("output", Projection), ("gate", Gate))


class Step(Structure):
    _fields_ = (
        *_each(Norm, "norm post_norm"),
        ("main", Network),
        *_each(c_int64, "heads key_heads head_size window"),
        *_each(c_double, "scale softcap"),
        ("sinks", c_void_p),
        *_each(Norm, "query_norm key_norm"),
        *_each(c_int64, "top normalized"),
        *_each(Dense, "router shared_gate"),
        ("shared", Network),
    )


class Past(Structure):
    _fields_ = (
        *_each(c_void_p, "keys values"),
        *_each(c_int64, "length batch_stride head_stride"),
        *_each(c_void_p, "cos sin"),
        *_each(c_int64, "rotated angle_stride"),
    )


class Pass(Structure):
    _fields_ = (
        ("call", Call),
        *_each(c_int64, "batch tokens count"),
        *_each(c_void_p, "steps visible"),
        ("visible_length", c_int64),
    )
