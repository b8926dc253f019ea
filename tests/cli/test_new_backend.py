"""A plugin author's afternoon: the template, a broken line, then the guide's fused kernel."""

import json
import re
import sys

import pytest

from qsdk._conformance.cases import all_cases
from support import ROOT, SEED, passed_in_child, run_python, run_qsdk, sample, tiny_llama

pytestmark = pytest.mark.slow
tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")


FUSED, BIND, PREPARE, FUSED_NORM = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "writing-a-backend.md").read_text(), re.DOTALL
)


@pytest.fixture
def kernel(tmp_path, request):
    run_qsdk("new-backend", "acme", *getattr(request, "param", ()), cwd=tmp_path)
    folder = tmp_path / "qsdk-acme"
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    info = folder / "src" / "qsdk_acme-1.dist-info"  # ci/install_check installs it with pip
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[qsdk]\nacme = {project['entry-points']['qsdk']['acme']}\n")
    return folder / "src" / "qsdk_acme" / "backend.py"


def conformance(kernel, *options):
    return run_qsdk("conformance", "--backend", "acme", *options, path=kernel.parents[1], check=False)


def test_a_broken_line_is_pointed_at(kernel):
    kernel.write_text(kernel.read_text().replace("(levels - zeros)", "(levels - zeros - 1)"))
    done = conformance(kernel, "--max-failures", "3", "--shrink", "0")
    assert done.returncode == 1 and "likely cause: the zero point is off by one" in done.stdout


@pytest.mark.rotating
def test_the_guides_fused_kernel_conforms(kernel):
    kernel.write_text(f"{kernel.read_text()}\n{FUSED}")
    report = json.loads(conformance(kernel, "-k", "gemv", *sample(4), "--json").stdout)
    assert report["counts"]["failed"] == 0 and report["counts"]["passed"] > 250
    assert (report["support"]["nf4"]["gemv"], report["support"]["int8"]["gemv"]) == ("own", "composed")


def test_the_guides_fused_norm_conforms(kernel):
    kernel.write_text(f"{kernel.read_text()}\n{FUSED_NORM}")
    report = json.loads(conformance(kernel, "-k", "steps/", *sample(16), "--json").stdout)
    assert report["counts"]["failed"] == 0 and report["operators"]["steps"]["own"] > 15


@pytest.mark.parametrize("kernel", [["--own-memory"]], indirect=True)
@pytest.mark.parametrize(
    ("last", "own", "advice", "trips"),
    [
        (1, "dequantize", "write gemv", None),
        (2, "gemv", "", 2 * 4 + 2),
        (3, "steps", "", 2 * 5 + 2),
        (4, "steps", "", 1),
    ][SEED % 2 :: 2],
)
def test_each_step_to_a_decoder_on_a_device_with_its_own_memory_runs(kernel, last, own, advice, trips, tmp_path):
    sections = re.split(r"^## \d\. ", (ROOT / "docs" / "own-memory.md").read_text(), flags=re.MULTILINE)
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", "".join(sections[: last + 1]), re.DOTALL):
        with kernel.with_name(name).open("a") as file:
            file.write(f"\n{code}")
    report = json.loads(conformance(kernel, *sample(64), "--json").stdout)
    assert report["counts"]["failed"] == 0 and report["operators"][own]["own"] > 3
    assert report["version"] == "1"

    tiny_llama(tied=True).save_pretrained(tmp_path / "shape")
    options = "--backend", "acme", "--model", tmp_path / "shape", "--operators", "--json"
    token = json.loads(run_qsdk("bench", *options, path=kernel.parents[1]).stdout)["token"]
    assert token["next"].startswith(advice) and 0.99 < sum(row["share"] for row in token["operators"]) < 1.01
    assert trips in (None, sum(row["round_trips"] for row in token["operators"]))


@pytest.mark.rotating
def test_the_guides_layout_conforms(kernel):
    source = kernel.read_text().replace("QuantizedWeight, untile", "QuantizedWeight, tile, untile")
    kernel.write_text(f"{source}\n{PREPARE}")
    report = json.loads(conformance(kernel, *sample(24), "--json").stdout)
    assert report["counts"]["failed"] == 0 and report["counts"]["passed"] > 150
    kernel.write_text(
        kernel.read_text().replace("else tile(weight.part(name))", "else tile(weight.part(name).flip(0))")
    )
    assert "unprepare did not give back" in conformance(kernel, "--max-failures", "1", "--shrink", "0").stdout


@pytest.mark.compiler
@pytest.mark.parametrize(("kernel", "suffix"), [(["--native"], ".c"), (["--native"], ".cpp")], indirect=["kernel"])
@pytest.mark.rotating
def test_the_native_template_conforms_with_the_guides_bind(kernel, suffix):
    folder = kernel.parents[2]
    (folder / "native" / "kernel.c").rename(folder / "native" / f"kernel{suffix}")
    run_python("setup.py", "build_ext", "--inplace", cwd=folder, CFLAGS="-Wall -Wextra -Werror")
    kernel.write_text(f"{kernel.read_text()}\n{BIND}")
    options = ("-k", "fp32") if suffix == ".c" else sample(36)
    report = json.loads(conformance(kernel, *options, "--json").stdout)
    assert report["counts"]["failed"] == 0 and report["support"]["nf4"]["gemv"] == "own"
    assert suffix == ".cpp" or report["operators"]["bind"]["own"] >= 8


def test_the_workflow_runs_a_command_that_works(kernel):
    workflow = pytest.importorskip("yaml").safe_load(
        (kernel.parents[2] / ".github/workflows/conformance.yml").read_text()
    )
    *_, run, upload = workflow["jobs"]["conformance"]["steps"]
    run_qsdk(*run["run"].split()[1:], *sample(500), path=kernel.parents[1], cwd=kernel.parents[2])
    assert (kernel.parents[2] / upload["with"]["path"] / "report.html").exists()


@pytest.mark.rotating
def test_the_template_has_a_test_of_its_own_and_is_never_overwritten(kernel):
    folder = kernel.parents[2]
    ((passed, skipped),) = passed_in_child("-k", "gradient/backward/int4/", cwd=folder, path=folder / "src")
    ids = [case.id for case in all_cases() if case.id.startswith("gradient/backward/int4/")]
    assert len(ids) > 10 and (passed, skipped) == ([f"test_conformance[{case}]" for case in ids], [])
    again = run_qsdk("new-backend", "acme", cwd=folder.parent, check=False)
    assert again.returncode == 1 and "already exists" in again.stderr
