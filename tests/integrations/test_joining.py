"""No library is patched until a quantized model is made.

One that qsdk does not fit still imports, is left as it was, and is given no packed layer.
"""

import pytest

import qsdk
from support import run_python, tiny_llama

pytest.importorskip("peft")
pytestmark = pytest.mark.slow


def test_nothing_is_patched_until_a_quantized_model_is_made(tmp_path):
    qsdk.quantize_model(tiny_llama(), quiet=True).save_pretrained(tmp_path)
    program = """if True:
        import inspect, sys, torch, peft, transformers.trainer_utils, torch.optim.swa_utils
        from diffusers import DiffusionPipeline, ModelMixin
        from transformers import AutoModelForCausalLM, PreTrainedModel

        def main():
            from peft import prepare_model_for_kbit_training as prepare

            classes = [PreTrainedModel, peft.PeftModel, peft.tuners.tuners_utils.BaseTuner, ModelMixin]
            classes += [torch.optim.swa_utils.AveragedModel]
            functions = [prepare, transformers.trainer_utils.validate_quantization_for_training]
            functions += [inspect.unwrap(DiffusionPipeline.from_pretrained)]
            state = lambda: [*(dict(vars(kind)) for kind in classes), *(f.__code__ for f in functions)]
            before, signature = state(), inspect.signature(prepare)
            import qsdk
            qsdk.linear(torch.ones(32), qsdk.quantize(torch.ones(8, 32)))
            qsdk.read_checkpoint(sys.argv[1]), qsdk.CheckpointReader(sys.argv[1])
            print(before == state())
            model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
            print(any(old == new for old, new in zip(before, state())), signature == inspect.signature(prepare))
            print(prepare(model).is_gradient_checkpointing)

        main()"""
    pytest.importorskip("diffusers")
    assert run_python("-c", program, tmp_path).stdout.split() == ["True", "False", "True", "True"]


def test_a_pipeline_takes_a_config_that_is_made_within_its_call(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    diffusers.DDPMPipeline(diffusers.UNet2DModel(8, **blocks), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    program = """if True:
        import sys, qsdk
        from diffusers import DDPMPipeline
        pipeline = DDPMPipeline.from_pretrained(sys.argv[1], quantization_config=qsdk.QuantizationConfig("int4"))
        print(any(isinstance(module, qsdk.nn.QuantizedLinear) for module in pipeline.unet.modules()))"""
    assert run_python("-c", program, tmp_path).stdout == "True\n"


def test_a_peft_that_lacks_a_name_is_not_patched_in_part_and_takes_no_packed_model():
    program = """if True:
        import peft, torch
        from peft.tuners.tuners_utils import BaseTuner
        from peft.utils import other
        before = dict(vars(BaseTuner))
        del other.prepare_model_for_kbit_training  # among the last to be patched
        import qsdk
        qsdk.nn.QuantizedLinear(32, 8)
        print(before == dict(vars(BaseTuner)))
        adapt = lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
        print(type(adapt(torch.nn.Sequential(torch.nn.Linear(32, 8)))).__name__)
        try:
            adapt(qsdk.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8))))
        except qsdk.QsdkError as error:
            print(error)"""
    unchanged, dense, refusal = run_python("-c", program).stdout.splitlines()
    assert (unchanged, dense) == ("True", "PeftModel")
    assert "cannot work with this release of peft" in refusal and "prepare_model_for_kbit_training" in refusal


def test_a_transformers_that_lacks_a_name_is_not_patched_in_part_and_nothing_is_quantized_in_it(tmp_path):
    program = """if True:
        import sys
        from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel
        model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1))
        model.save_pretrained(sys.argv[1])
        del PreTrainedModel._adjust_bias
        before = dict(vars(PreTrainedModel))
        import qsdk
        qsdk.nn.QuantizedLinear(32, 8)
        print(before == dict(vars(PreTrainedModel)))
        for call in (lambda: qsdk.quantize_model(model), lambda: qsdk.load_pretrained(sys.argv[1])):
            try:
                call()
            except qsdk.QsdkError as error:
                print(error)"""
    unchanged, *refusals = run_python("-c", program, tmp_path).stdout.splitlines()
    assert unchanged == "True" and ["release of transformers" in refusal for refusal in refusals] == [True, True]
