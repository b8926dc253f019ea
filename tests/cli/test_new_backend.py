"""A plugin author's afternoon: the template, a broken line, then the guide's fused kernel."""

import json
import re
import sys

import pytest

from qsdk._conformance.cases import all_cases
from support import ROOT, passed_in_child, run_qsdk

pytestmark = pytest.mark.slow
tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")


@pytest.fixture
def kernel(tmp_path):
    run_qsdk("new-backend", "acme", cwd=tmp_path)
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
    done = conformance(kernel, "--max-failures", "3")
    assert done.returncode == 1 and "likely cause: the zero point is off by one" in done.stdout


def test_the_guides_fused_kernel_conforms(kernel):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "writing-a-backend.md").read_text(), re.DOTALL)
    kernel.write_text(f"{kernel.read_text()}\n{code}")
    report = json.loads(conformance(kernel, "-k", "gemv", "--json").stdout)
    assert report["counts"]["failed"] == 0 and report["counts"]["passed"] > 500
    assert (report["support"]["nf4"]["gemv"], report["support"]["int8"]["gemv"]) == ("own", "composed")


def test_the_template_has_a_test_of_its_own_and_is_never_overwritten(kernel):
    folder = kernel.parents[2]
    ((passed, skipped),) = passed_in_child("-k", "gradient/backward/int4/", cwd=folder, path=folder / "src")
    ids = [case.id for case in all_cases() if case.id.startswith("gradient/backward/int4/")]
    assert len(ids) > 10 and (passed, skipped) == ([f"test_conformance[{case}]" for case in ids], [])
    again = run_qsdk("new-backend", "acme", cwd=folder.parent, check=False)
    assert again.returncode == 1 and "already exists" in again.stderr
