"""ONNX Runtime's MatMulNBits at its fastest setting, which quantizes activations to 8 bits."""

import functools

import torch
from torch import Tensor

from qsdk._bench.contender import Contender, Run, Unavailable
from qsdk._bench.contenders import PEER_GROUP, symmetric_int4

_once = functools.cache(lambda function, *arguments: function(*arguments))


def contender(weight: Tensor) -> Contender:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    if not weight.is_cpu:
        raise Unavailable("it is set up for the CPU only")
    n, k = weight.shape
    codes, scales, values = symmetric_int4(weight)
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(n, -1, PEER_GROUP // 2)
    constants = [numpy_helper.from_array(t.numpy(), name) for name, t in (("codes", pairs), ("scales", scales.float()))]
    sizes = {"K": k, "N": n, "bits": 4, "block_size": PEER_GROUP, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], domain="com.microsoft", **sizes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["M", size]) for name, size in (("x", k), ("y", n)))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    # One pool for all copies, as a model's layers have, so that its threads stay awake from one to the next.
    _once(onnxruntime.set_global_thread_pool_sizes, torch.get_num_threads(), 1)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False

    def new_copy() -> Run:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    return Contender(values, pairs.nbytes + 4 * scales.numel(), new_copy, Tensor.float, sets_up=True)
