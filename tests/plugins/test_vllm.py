"""What can be said of qsdk-vllm without vLLM. ci/vllm_check runs the checks in on_vllm."""

import re

import qsdk
from support import ROOT

SOURCE = "".join(file.read_text() for file in (ROOT / "plugins" / "qsdk-vllm" / "src").rglob("*.py"))


def test_it_uses_only_qsdks_public_names():
    used = set(re.findall(r"\bqsdk\.(\w+)", SOURCE))
    assert "CheckpointReader" in used and used <= {*qsdk.__all__, "__version__"}
    assert set(re.findall(r"\bqsdk\.nn\.(\w+)", SOURCE)) <= set(qsdk.nn.__all__)


def test_the_release_that_it_names_is_the_one_that_is_checked():
    (checked,) = re.findall(r"vllm==(\d+\.\d+)", (ROOT / "ci" / "vllm_check").read_text())
    assert f'TESTED = ("{checked}",)' in SOURCE and f"**vLLM {checked}**" in (ROOT / "docs" / "vllm.md").read_text()
