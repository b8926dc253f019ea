"""A model that is parted between a device and the host, and how often a mixture waits for its device."""

import pytest
import torch

import qsdk
from families import GEMMA4_EXPERTS, build, exact_llm, greedy, packed
from qsdk._dispatch.registry import registry
from qsdk._dispatch.selection import Selection, applied
from qsdk._ops import routes

PROMPTS = [list(range(40)), [5]]


def tokens(llm):
    return [result.outputs[0].token_ids for result in llm.generate(PROMPTS, greedy())]


def on_the_host(path, **options):
    with applied(Selection()):
        return tokens(exact_llm(path, **options))


def devices(llm):
    """A letter for each step."""
    return "".join(step.device.type[0] for step in llm._service.engine.stepper.runner.decoder.steps)


def give_memory(monkeypatch, free):
    monkeypatch.setattr(torch.sim, "mem_get_info", lambda device: (free, free), raising=False)


@pytest.mark.parametrize(
    ("family", "changes", "options", "where", "words"),
    [
        ("qwen3_5_moe_text", {}, {"cpu_experts": "all"}, "scscscs", "the experts of 3 blocks"),
        ("qwen3_5_moe_text", {}, {"cpu_experts": 2, "cpu_blocks": 1}, "ccscsss", "1 block, and the experts of 1 block"),
        ("gpt_oss", {"tie_word_embeddings": True}, {"cpu_blocks": 1}, "ccsss", "1 block"),
        ("deepseek_v3", {}, {"cpu_experts": 9}, "ssscs", "the experts of 1 block"),
        ("gemma4_text", GEMMA4_EXPERTS, {"cpu_experts": 1}, "scsssss", "the experts of 1 block"),
        ("llama", {}, {"cpu_blocks": "all"}, "ccccs", "2 blocks"),
    ],
)
@pytest.mark.parametrize("dense", [False, True], ids=["direct", "through transformers"])
def test_experts_or_whole_blocks_stay_on_the_host_when_asked(family, changes, options, where, words, dense, tmp_path):
    (build if dense else packed)(family, **changes).save_pretrained(tmp_path)
    loading = {"quantize": "int4"} if dense else {}
    llm = exact_llm(tmp_path, max_num_batched_tokens=17, **options, **loading)
    assert devices(llm) == where and f"on the CPU: {words} |" in repr(llm)
    assert tokens(llm) == on_the_host(tmp_path, **loading)


def test_by_default_no_more_stays_on_the_host_than_must_and_the_experts_go_first(tmp_path, monkeypatch):
    packed("mixtral", num_hidden_layers=3, num_local_experts=8).save_pretrained(tmp_path)
    expected, found = on_the_host(tmp_path), {}
    for free in range(500_000, 110_000, -8_000):
        give_memory(monkeypatch, free)
        llm = exact_llm(tmp_path, max_model_len=48)
        if devices(llm) not in found:
            found[devices(llm)] = tokens(llm)
    assert list(found) == ["sssssss", "scsssss", "scscsss", "scscscs", "ccscscs", "ccccscs", "ccccccs"]
    assert all(own == expected for own in found.values())


def test_a_model_that_cannot_fit_goes_to_the_cpu_unless_the_device_was_chosen(tmp_path, monkeypatch):
    packed("gemma4_text").save_pretrained(tmp_path)
    with pytest.raises(qsdk.QsdkError, match="share their keys or inputs, so none can stay on the CPU"):
        exact_llm(tmp_path, cpu_blocks=1)
    give_memory(monkeypatch, 100_000)
    with pytest.raises(torch.OutOfMemoryError, match="which has 100,000 free"):
        exact_llm(tmp_path)
    monkeypatch.setattr(registry().find("sim").backend, "emulated", False)
    with applied(Selection()), pytest.warns(qsdk.FallbackWarning, match="the CPU is used in place of sim"):
        assert set(devices(exact_llm(tmp_path))) == {"c"}


def test_a_model_that_runs_out_of_memory_as_it_is_quantized_is_parted(tmp_path, monkeypatch):
    build("mixtral", num_local_experts=8).save_pretrained(tmp_path)
    load = qsdk.load_pretrained

    def full(path, device_map=None, **options):
        if device_map != "cpu":
            raise torch.OutOfMemoryError("out of memory")
        return load(path, device_map=device_map, **options)

    expected = on_the_host(tmp_path, quantize="int4")
    monkeypatch.setattr("qsdk._llm.starting.load_pretrained", full)
    give_memory(monkeypatch, 250_000)
    llm = exact_llm(tmp_path, quantize="int4", max_model_len=48)
    assert devices(llm) == "scsss" and tokens(llm) == expected


@pytest.mark.parametrize(
    "options", [{"cpu_experts": -1}, {"cpu_blocks": "some"}, {"cpu_blocks": 1, "device_map": "cpu"}]
)
def test_a_placement_that_makes_no_sense_is_named(options, tmp_path):
    with pytest.raises(qsdk.QsdkError, match=next(iter(options))):
        exact_llm(tmp_path, **options)


@pytest.mark.parametrize("fused", [True, False])
def test_a_mixture_never_waits_for_a_token_and_once_a_block_for_a_prompt(fused, tmp_path, monkeypatch):
    packed("qwen3_moe", num_hidden_layers=3).save_pretrained(tmp_path)
    model, waits = qsdk.load_pretrained(tmp_path, fuse=fused), []
    ids = torch.arange(3, 3 + routes.GATHERED_ROWS, device="sim")[None]
    expected = model.generate(ids, max_new_tokens=1)
    cpu = torch.Tensor.cpu

    def watched(tensor):  # the simulated kernels read their operands so too, but never a choice of experts
        waits.extend([len(tensor)] * (not tensor.is_cpu and tensor.dtype == torch.int64 and tensor.shape[1:] == (2,)))
        return cpu(tensor)

    monkeypatch.setattr(torch.Tensor, "cpu", watched)
    assert model.generate(ids, max_new_tokens=5)[:, :-4].tolist() == expected.tolist()
    assert waits == [ids.shape[1]] * (2 if fused else 3)  # the decoder's last block takes only the last token


def test_an_expert_outside_the_stack_gives_nan_in_its_row():
    stack = packed("mixtral").model.layers[0].mlp.experts.down_proj.qweight
    x, chosen = torch.randn(2, 96), torch.tensor([[0, 4], [-1, 3]])
    out = qsdk.matmul_experts(x.to("sim"), stack.to("sim"), chosen.to("sim")).cpu()
    assert out.isnan().all(-1).tolist() == [[False, True], [True, False]]
    torch.testing.assert_close(out[[0, 1], [0, 1]], qsdk.matmul_experts(x, stack, torch.tensor([[0], [3]]))[:, 0])


def test_experts_wait_for_nothing_while_a_graph_is_captured(monkeypatch):
    stack = packed("mixtral").model.layers[0].mlp.experts.down_proj.qweight
    x, chosen = torch.randn(40, 96), torch.randint(0, 4, (40, 2))
    expected, operands = qsdk.matmul_experts(x, stack, chosen), (x.to("sim"), stack.to("sim"), chosen.to("sim"))
    monkeypatch.setattr("qsdk._ops.routes._sorted", lambda chosen: pytest.fail("it read the choice of experts"))
    monkeypatch.setattr(torch.sim, "is_current_stream_capturing", lambda: True, raising=False)
    torch.testing.assert_close(qsdk.matmul_experts(*operands).cpu(), expected, rtol=1e-4, atol=1e-4)
