import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from qsdk._conformance.known_failures import read_known_failures
from support import install_plugin, run_python, run_qsdk, sample

pytestmark = pytest.mark.slow
ROWS = "shape/gemv/nf4/m{}-n72-k160/fp16-exact"
MOODY = """
    import ctypes, time
    from qsdk.backend import BackendInfo, hookimpl
    from wrong_backends import Right

    class Moody(Right):
        poisoned = False

        def supports(self, call):
            return call.dtype.itemsize == 2 or "no <b>float32</b>"

        def gemv(self, x, w, bias):
            print("chatter on standard output")
            if len(x) == 2:
                ctypes.string_at(0)
            if len(x) == 4:
                time.sleep(60)
            if len(x) == 6 or self.poisoned:
                self.poisoned = True
                raise RuntimeError("illegal access <script>\\x1b[2J")
            return super().gemv(x, w, bias) + (len(x) == 8)

    @hookimpl
    def qsdk_backends():
        return [BackendInfo(name="moody", device_type="cpu", api_version=1, load=Moody)]
"""


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    install_plugin(folder, "moody", MOODY)
    return folder


def moody(plugins, ids, *options):
    cases = [word for case_id in ids for word in ("--case", case_id)]
    return run_qsdk("conformance", "--backend", "moody", "--shrink", 0, *cases, *options, path=plugins, check=False)


@pytest.mark.rotating
def test_the_run_outlives_a_crash_a_hang_and_a_poisoned_device(plugins, tmp_path):
    others = [ROWS.format(1).replace("fp16", "fp32"), "lifecycle/stream/nf4/m3-n128-k256/bf16-exact-bias"]
    files = {option: tmp_path / "new" / option for option in ("report", "junit", "html")}
    options = [word for option, path in files.items() for word in (f"--{option}", path)]
    done = moody(plugins, [ROWS.format(rows) for rows in range(1, 9)] + others, "--timeout", "3", *options)
    assert done.returncode == 1 and "\x1b" not in done.stdout and "Traceback" not in done.stderr

    report = json.loads(files["report"].read_text())
    cases = {case["id"]: case for case in report["cases"]}
    assert [cases[ROWS.format(rows)]["status"] for rows in range(1, 9)] == ["passed", "failed"] * 4
    assert [cases[case_id]["status"] for case_id in others] == ["declined", "not run"]
    for rows, words in ((2, "Segmentation fault"), (4, "hung"), (6, "illegal access"), (8, "expected")):
        assert words in cases[ROWS.format(rows)]["message"]
    assert "qsdk_moody.py" in cases[ROWS.format(2)]["message"] and "qsdk_moody.py" in cases[ROWS.format(4)]["message"]
    assert cases[ROWS.format(1)]["kernel"] == "own" and not report["conforms"]

    suite = ElementTree.parse(files["junit"]).find("testsuite")
    assert (suite.get("tests"), len(suite.findall("*/failure")), len(suite.findall("*/skipped"))) == ("10", 4, 2)
    page = files["html"].read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>float32" not in page

    repeat = shlex.split(cases[ROWS.format(8)]["repeat"])[1:]
    again = run_qsdk(*repeat, "--shrink", 0, path=plugins, check=False)  # on the way it would meet the hang again
    assert again.returncode == 1 and "0 passed, 1 failed" in again.stdout


@pytest.mark.rotating
def test_known_failures_excuse_a_failure_and_report_a_pass(plugins, tmp_path):
    known = tmp_path / "known.txt"
    known.write_text(f"{ROWS.format(8)}  tail bug\n{ROWS.format(1)}  fixed by now\ngone/case  renamed\n")
    done = moody(plugins, [ROWS.format(8), ROWS.format(3)], "--known-failures", known)
    assert done.returncode == 0 and "1 known failure" in done.stdout and "gone/case, which is no case" in done.stderr
    done = moody(plugins, [ROWS.format(1)], "--known-failures", known)
    assert done.returncode == 1 and "UNEXPECTED PASS" in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_known_failures_file_reads_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "known.txt"
    path.write_bytes("a/b\tcafé \r\n\r\n  # note\r\n c/d: # why\r\n".encode(encoding))
    assert read_known_failures(path) == {"a/b": "café", "c/d": "why"}
    path.write_text("\na/b\n")
    with pytest.raises(ValueError, match="line 2: give a reason"):
        read_known_failures(path)


def test_the_same_cases_run_in_a_vendors_pytest(plugins, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from qsdk.testing import conformance_test\ntest = conformance_test('moody')\n"
    )
    chosen = [
        f"test_it.py::test[{case}]" for case in (ROWS.format(1), ROWS.format(8), ROWS.format(1).replace("fp16", "fp32"))
    ]
    done = run_python("-m", "pytest", "-q", *chosen, path=plugins, cwd=tmp_path, check=False)
    assert "1 failed, 1 passed, 1 skipped" in done.stdout


def test_the_reference_backend_conforms():
    report = json.loads(run_qsdk("conformance", "--backend", "reference", *sample(8), "--json").stdout)
    assert report["counts"]["passed"] > 800 and report["counts"]["declined"] == 0
    products = dict.fromkeys(("gemv", "matmul", "backward", "experts"), "composed")
    assert report["support"]["nf4"] == {"dequantize": "own", **products}


def test_the_report_says_whose_each_operator_is_and_can_carry_speed(qsdk_command, monkeypatch, tmp_path):
    monkeypatch.setattr("qsdk._bench.beside_reference.SIDE", 128)
    monkeypatch.setattr("qsdk._bench.layers.MAX_COPIES", 2)
    files = ("--report", tmp_path / "json", "--html", tmp_path / "html")
    status, text = qsdk_command("conformance", "--backend", "reference", "-k", "dtype/*/fp4/*fp32", "--speed", *files)
    assert status == 0 and re.search(r"dequantize +2 +0 +0 *\n +gemv +0 +4 ", text) and "memory read" in text
    speed = json.loads((tmp_path / "json").read_text())["speed"]
    assert {name: len(times) for name, times in speed["microseconds"].items()} == {"reference": 3, "memory read": 3}
    assert "memory read" in (tmp_path / "html").read_text()
