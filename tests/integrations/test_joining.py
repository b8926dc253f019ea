"""A library that qsdk does not fit still imports, is left as it was, and is given no packed layer."""

import pytest

from support import run_python

pytest.importorskip("peft")
pytestmark = pytest.mark.slow


def test_a_peft_that_lacks_a_name_is_not_patched_in_part_and_takes_no_packed_model():
    program = """if True:
        import peft, torch
        from peft.tuners.tuners_utils import BaseTuner
        from peft.utils import other
        before = dict(vars(BaseTuner))
        del other.prepare_model_for_kbit_training  # among the last to be patched
        import qsdk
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
        print(before == dict(vars(PreTrainedModel)))
        for call in (lambda: qsdk.quantize_model(model), lambda: qsdk.load_pretrained(sys.argv[1])):
            try:
                call()
            except qsdk.QsdkError as error:
                print(error)"""
    unchanged, *refusals = run_python("-c", program, tmp_path).stdout.splitlines()
    assert unchanged == "True" and ["release of transformers" in refusal for refusal in refusals] == [True, True]
