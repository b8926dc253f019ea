"""Loading onto a device that is not the host, whose backend has a layout of its own.

The simulated device changes torch for the whole process, so this file runs alone. vLLM's attention cannot run there.
"""

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model

import families
import qsdk
from on_vllm import engine, model_of


def test_each_packed_layer_is_on_the_device_and_gives_the_hosts_result(tmp_path, monkeypatch):
    from qsdk_vllm.loader import QsdkLoader

    model = families.build("qwen3_moe", tie_word_embeddings=True)
    layers = {"q_proj": "int8", "k_proj": None}
    qsdk.quantize_model(model, "int4", layers=layers, embeddings=True, quiet=True).save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        config, on_host = llm.llm_engine.vllm_config, model_of(llm)
        config.compilation_config.static_forward_context.clear()
        qsdk.set_backend("sim")
        with set_current_vllm_config(config):
            with torch.device("sim"):
                on_device = initialize_model(config)
            QsdkLoader(config.load_config).load_weights(on_device, config.model_config)
        assert {tensor.device.type for tensor in on_device.parameters()} == {"sim"}
        assert on_device.model.layers[0].self_attn.o_proj.projection.parts[0].qweight.format.layout.backend == "sim"

        x, chosen, weights = torch.randn(3, 64), torch.tensor([[0, 3], [1, 2], [3, 0]]), torch.rand(3, 2)
        calls = {
            "model.embed_tokens": lambda layer, to: layer(chosen[0].to(to)),
            "model.layers.0.self_attn.qkv_proj": lambda layer, to: layer(x.to(to))[0],
            "model.layers.1.mlp.experts.routed_experts": lambda layer, to: layer.forward_modular(
                x.to(to), weights.to(to), chosen.to(to)
            ),
            "lm_head": lambda layer, to: layer.quant_method.apply(layer, x.to(to)),
        }
        for name, call in calls.items():
            got, expected = call(on_device.get_submodule(name), "sim"), call(on_host.get_submodule(name), "cpu")
            torch.testing.assert_close(got.cpu(), expected, rtol=1e-4, atol=1e-4)
        monkeypatch.setattr(llm.llm_engine.engine_core, "shutdown", lambda: None)  # it would ask the device
