"""Runs in a process of its own, since Triton cannot leave its interpreter."""

import dataclasses
import inspect
import json

import pytest
import torch

import qsdk
from qsdk_backends import _triton, cuda, rocm, xpu

_triton.start_interpreter()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.runtime.interpreter import interpreter_builder  # noqa: E402

from qsdk._conformance.case import DTYPES, Case  # noqa: E402
from qsdk._conformance.cases import all_cases  # noqa: E402
from qsdk._conformance.checks import run_case  # noqa: E402
from qsdk._conformance.recipes import make_weight, recipe_format  # noqa: E402
from qsdk._conformance.target import Target  # noqa: E402
from qsdk._spec.weight import empty_weight  # noqa: E402
from qsdk_backends._triton import kernels, launch, tiles, tuning  # noqa: E402
from qsdk_backends._triton.decoder import EmulatedGraphs  # noqa: E402
from qsdk_backends._triton.interpreter import KernelFault  # noqa: E402
from support import assert_product  # noqa: E402

BACKENDS = {"cuda": cuda, "rocm": rocm, "xpu": xpu}
TABLES = [
    (name, names.split()[0].replace("*", {"cuda": "sm_89", "rocm": "gfx1100", "xpu": "xe"}[name]))
    for name, package in BACKENDS.items()
    for names in json.loads(package.emulate()[0].tile_file.read_text())
]


@triton.jit
def arithmetic(a, b, out):
    lanes = tl.arange(0, 256)
    x, y = tl.load(a + lanes), tl.load(b + lanes)
    tl.store(out + lanes, ((x * y - x).to(tl.float32) * 1.001 + lanes).to(tl.bfloat16))


def test_bfloat16_is_computed_and_rounded_as_torch_does():
    x, y, out = (torch.randn(256).bfloat16() for _ in range(3))
    arithmetic[(1,)](x, y, out)
    assert torch.equal(out, ((x * y - x).float() * 1.001 + torch.arange(256)).bfloat16())


@triton.jit
def copy_four(source, target, shift):
    tl.store(target + tl.arange(0, 4), tl.load(source + shift + tl.arange(0, 4)))


@pytest.mark.parametrize(
    ("programs", "shift", "fault"), [(1, 1, "element 4 of"), (1, -1, "element -1 of"), (2, 0, "written twice")]
)
def test_a_stray_access_is_caught_even_where_it_lands_in_another_argument(programs, shift, fault):
    memory = torch.arange(12.0)
    copy_four[(1,)](memory[4:8], memory[8:], 0)
    assert memory[8:].tolist() == [4, 5, 6, 7]
    with pytest.raises(KernelFault, match=fault):
        copy_four[(programs,)](memory[4:8], memory[8:], shift)


@triton.jit
def double_in_place(memory, shift, again):
    own = memory + tl.program_id(0) + tl.arange(0, 1)
    tl.store(own, 2 * tl.load(own + shift))
    if again:
        tl.load(own)


@pytest.mark.parametrize(("shift", "again"), [(1, False), (0, True)])
def test_a_program_may_replace_only_what_it_alone_reads_and_reads_no_more(shift, again):
    double_in_place[(2,)](memory := torch.ones(3), 0, False)
    assert memory.tolist() == [2, 2, 1]
    with pytest.raises(KernelFault, match="both read and written"):
        double_in_place[(2,)](memory, shift, again)


@pytest.mark.parametrize(("name", "architecture"), TABLES)
def test_every_shipped_tile_is_right(name, architecture, monkeypatch):
    monkeypatch.setenv("QSDK_EMULATED_GPU", architecture)
    table = BACKENDS[name].emulate()[0].table(qsdk.quantize(torch.ones(1, 32)))
    target = Target(name, emulate=True)
    for index, rows in enumerate([1, *(tile.up_to + 1 for tile in table if 0 < tile.up_to < 1000)]):
        weight, dtype = ("nf4", "gptq", "int3", "q4_k", "int4")[index % 5], ("bf16", "fp16")[index % 2]
        result = run_case(Case("shape", "linear", weight, 70, 530, (rows,), dtype, bias=True), target)
        assert result.status == "passed", result


@pytest.mark.parametrize("name", BACKENDS)
def test_required_products_of_up_to_16_rows_are_fused(name):
    backend, _ = BACKENDS[name].emulate()
    for case in all_cases():
        if case.required:
            weight = empty_weight(recipe_format(case.weight, case.n, case.k), torch.float32, "meta")
            assert all(backend.tile(weight, DTYPES[case.dtype], rows) for rows in (1, 2, 16)), case.id


@pytest.mark.parametrize("weight", ["int2", "int3", "q4_k", "q5_k", "q6_k", "int8", "nf4", "gptq"])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1024, 14336), (576, 1536)])
def test_one_row_takes_one_launch_at_any_width_and_with_act_order(weight, n, k):
    backend, _ = cuda.emulate()
    weight, x = (
        empty_weight(recipe_format(weight, n, k), torch.float32, "meta"),
        torch.empty(1, k, device="meta").half(),
    )
    product = launch.fused(x, weight, None, backend.tile(weight, x.dtype, 1), backend.gpu(x.device))
    assert len(product.launches) == 1


def with_part(weight, name, value):
    parts = {each: weight.part(each) for each in weight.tensors}
    return qsdk.QuantizedWeight(weight.format, {**parts, name: value(parts[name])}, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [2.0**-20, 2.0**-6, 2.0**9, 2.0**20])
def test_a_table_may_lie_outside_the_range_of_float16_if_its_weights_do_not(factor, dtype):
    weight = make_weight("bnb", recipe_format("bnb", 64, 128), "random", 0)
    weight = with_part(with_part(weight, "table", lambda t: t * factor), "scales", lambda t: t / factor)
    x = torch.randn(2, 128).to(dtype)
    assert_product(cuda.emulate()[0].matmul(x, weight, None), x, weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("zero", [0, 16, 129, 255])
def test_any_zero_point_of_one_byte_is_taken_from_4_bit_codes(zero, dtype):
    weight = make_weight("gptq", recipe_format("gptq", 64, 128), "random", 0)
    weight, x = with_part(weight, "zeros", lambda t: torch.full_like(t, zero)), torch.randn(2, 128).to(dtype)
    assert_product(cuda.emulate()[0].matmul(x, weight, None), x, weight)


@pytest.mark.parametrize("operator", ["gemv", "matmul_4bit"])
@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_weights_past_float16_give_the_right_result(name, operator):
    case = Case("numerics", operator, "int4", 16, 64, (3,), "fp16", data="huge-weights")
    assert run_case(case, Target(name, emulate=True)).status == "passed"


@pytest.mark.parametrize(("dtype", "weight"), [("bf16", "int4"), ("fp16", "gptq"), ("fp16", "q4_0")])
def test_xpu_gives_prepared_weights_to_onednn_unless_there_is_a_bias(dtype, weight, monkeypatch):
    target, calls = Target("xpu", emulate=True), []
    product = torch._weight_int4pack_mm_with_scales_and_zeros
    monkeypatch.setattr(torch, product.__name__, lambda *arguments: calls.append(1) or product(*arguments))
    for bias in (True, False):
        result = run_case(Case("shape", "linear", weight, 80, 128, (3,), dtype, bias=bias), target)
        assert (result.status, len(calls)) == ("passed", not bias), result


@pytest.mark.parametrize(("weight", "k"), [("table4", 96), ("table4", 1100), ("gptq", 1100)])
def test_a_token_meets_its_experts_in_one_product(weight, k):
    case = Case("experts", "matmul_experts", weight, 70, k, (2, 2), "fp16", routing="spread", bias=True)
    result = run_case(case, Target("cuda", emulate=True))
    assert (result.status, result.kernel) == ("passed", "own"), result


@pytest.mark.parametrize("k", [64, 1024])
def test_an_expert_outside_the_stack_gives_nan_in_its_row_alone(k):
    stack, x = qsdk.quantize(torch.randn(3, 70, k)), torch.randn(4, k)
    out = cuda.emulate()[0].matmul_experts(x, stack, torch.tensor([[-1], [2], [3], [2**32]]), torch.zeros(3, 70))
    assert out[[0, 2, 3]].isnan().all()
    assert_product(out[1, 0], x[1], stack.expert(2))


def test_the_dense_product_joins_its_slabs(monkeypatch):
    monkeypatch.setattr(launch, "SLAB_ELEMENTS", 1)
    target = Target("cuda", emulate=True)
    for operator, weight in (("linear", "vptq-everything"), ("backward", "gptq")):
        result = run_case(Case("format", operator, weight, 150, 70, (3,), "fp16", bias=True), target)
        assert result.status == "passed", result


@pytest.mark.parametrize("rows", [1, 2])
def test_the_last_tile_of_a_weight_past_2_to_the_31_words_is_reached(rows, monkeypatch):
    """Its memory is never touched but for that tile, and only the last programs run."""
    small = qsdk.quantize(torch.randn(64, 256), "int8")
    weight = empty_weight(dataclasses.replace(small.format, shape=(2**25 + 64, 256)), torch.float32, "cpu")
    for name, tensor in small.tensors.items():
        weight.tensors[name][-1:] = tensor
    backend, _ = cuda.emulate()
    x = torch.randn(rows, 256).bfloat16()
    product = launch.fused(x, weight, None, backend.tile(weight, x.dtype, rows), backend.gpu(x.device))
    (only,) = product.launches
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: None)
    for back in (1, 2, 3, 4):
        monkeypatch.setattr(interpreter_builder, "grid_idx", (only.grid[0] - back, 0, 0))
        only._replace(grid=(1,)).run()
    assert_product(product.out[:, -64:], x, small)


def test_tuning_stores_the_fastest_tiles_and_a_damaged_file_is_passed_over(tmp_path, monkeypatch):
    def made_up(run):
        launches = getattr(getattr(run, "__self__", None), "launches", None)
        return (3 if len(run.args[0]) < 32 else 0.5) if launches is None else 1 + (launches[0].warps != 8)

    monkeypatch.setenv("QSDK_TILES", str(tmp_path))
    monkeypatch.setattr(tuning, "seconds", made_up)
    monkeypatch.setattr(tuning, "CHOICES", {"warps": (2, 8), "rows": (16, 32)})
    backend, _ = cuda.emulate()
    weight = qsdk.quantize(torch.randn(64, 64))
    assert "32 rows and more: the dense product" in list(backend.tune([weight], torch.bfloat16))[-2]
    (file,) = tmp_path.iterdir()
    table = tiles.read_tuned(file)
    assert [(tile.up_to, tile.warps) for tile in table] == [(0, 4), (1, 8), (4, 8), (16, 8)]
    assert backend.tile(weight, torch.bfloat16, 17) is None

    for damage in ("[]", "{", file.read_text().replace('"outputs": 64', '"outputs": 48')):
        file.write_text(damage)
        with pytest.warns(UserWarning, match="ignoring the tuned settings"):
            assert tiles.read_tuned(file) is None


@pytest.mark.parametrize(
    ("mask", "without", "case"),
    [
        ("tl.minimum(rows, m - 1)", "rows", Case("shape", "matmul_4bit")),
        ("(outputs < n) & (split == 0)", "split == 0", Case("shape", "gemv", bias=True)),
    ],
)
def test_unmasking_one_load_fails_the_suite(mask, without, case, tmp_path, monkeypatch):
    source = inspect.getsource(kernels)
    assert mask in source
    (tmp_path / f"unmasked_{len(mask)}.py").write_text(source.replace(mask, without, 1))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(launch, "kernels", __import__(f"unmasked_{len(mask)}"))
    result = run_case(case, Target("cuda", emulate=True))
    assert result.status == "failed" and "a load reached element" in result.message


def test_a_pass_of_single_tokens_takes_few_launches_and_replays_as_a_graph(monkeypatch):
    """A graph keeps each launch's host arguments and reads nothing back. So those must not change with the position."""
    families, launches, captures = pytest.importorskip("families"), [], []
    model, prompts = families.packed(num_hidden_layers=1), [[5, 9, 2], list(range(17))]
    expected = families.exact_llm(model).generate(prompts, families.greedy(5))
    run = launch.Launch.run

    def recorded(self, warmup=False):
        numbers = [argument for argument in self.arguments if isinstance(argument, int | float)]
        launches[-1:] = [[*own, (self.kernel.__name__, self.grid, numbers)] for own in launches[-1:]]
        return run(self, warmup)

    def capture(graphs, work):
        def replay():
            launches.append([])
            with monkeypatch.context() as patch:
                patch.setattr(launch.Launch, "run", recorded)
                for name in ("item", "tolist", "__bool__", "__int__", "__index__", "__float__", "cpu"):
                    patch.setattr(torch.Tensor, name, None)
                work()

        captures.append(work())
        return replay

    monkeypatch.setattr("qsdk_backends._triton.decoder.EmulatedGraphs.capture", capture)
    with Target("cuda", emulate=True).selected():
        got = families.exact_llm(model).generate(prompts, families.greedy(5))
    assert [result.outputs for result in got] == [result.outputs for result in expected]
    assert len(captures) == 1 and launches == [launches[0]] * 2
    assert [name for name, _, _ in launches[0] if name not in ("product", "finish")] == [
        "add_and_norm", "rotate_heads", "write_cache", "attend", "merge", "add_and_norm", "gate", "add_and_norm",
    ]  # fmt: skip


def test_a_recurrent_model_replays_as_a_graph_too(monkeypatch):
    families, captures = pytest.importorskip("families"), []
    kinds = {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "linear_num_value_heads": 2}
    model, prompts = families.packed("qwen3_5_text", **kinds), [[5, 9, 2], [7]]
    expected = families.exact_llm(model).generate(prompts, families.greedy(5))
    capture = EmulatedGraphs.capture
    monkeypatch.setattr(EmulatedGraphs, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    with Target("cuda", emulate=True).selected():
        got = families.exact_llm(model, speculative=None).generate(prompts, families.greedy(5))
    assert [result.outputs for result in got] == [result.outputs for result in expected] and captures == [1]
