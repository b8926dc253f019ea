"""The hardware plugins, installed as a user would, on a machine that has none of their hardware."""

import importlib.util
import json
import shutil
import subprocess

import pytest

from support import ROOT, run_python

pytestmark = pytest.mark.slow
FOLDERS = {"npu": "plugins/qsdk-npu", "ipex": "plugins/qsdk-ipex"}


@pytest.mark.parametrize("source", ["folder", "git"])
def test_each_installs_and_shows_in_doctor(source, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, clone / folder)
    wanted = [clone / folder for folder in FOLDERS.values()]
    if source == "git":
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Plugins"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        wanted = [f"git+{clone.as_uri()}#subdirectory={folder}" for folder in FOLDERS.values()]
    isolation = ["--no-build-isolation"] if importlib.util.find_spec("hatchling") else []
    run_python("-m", "pip", "install", "--no-deps", *isolation, "--target", site, *wanted)

    program = "import qsdk_npu, qsdk_ipex, qsdk_command as c; print(qsdk_npu.__file__, qsdk_ipex.__file__); c.main()"
    files, _, output = run_python("-c", program, "doctor", "--json", path=site).stdout.partition("\n")
    assert files.count(str(site)) == 2
    rows = {row["name"]: row for row in json.loads(output)["backends"]}
    for name in FOLDERS:
        assert rows[name]["package"] == f"qsdk-{name}" and rows[name]["status"] != "broken"
        (text,) = (file.read_text() for file in site.glob(f"qsdk_{name}-*/METADATA"))
        always = [line for line in text.splitlines() if line.startswith("Requires-Dist") and "extra" not in line]
        assert always == ["Requires-Dist: qsdk"]  # a vendor's runtime could break or replace the user's torch
