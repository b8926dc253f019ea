"""GGUF files of a repository, by the names that llama.cpp and Ollama take."""

import pytest

import qsdk
from qsdk._checkpoints.files import fetch

library = pytest.importorskip("huggingface_hub")
PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
FILES = [
    "m-q4_k_m.gguf",
    "m-Q4_K_S.gguf",
    "m.BF16.gguf",
    "m.F16.gguf",
    "mmproj-F16.gguf",
    "m-Q2_K.gguf",
    "n-Q2_K.gguf",
    *PARTS,
]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    def download(repository, allow_patterns, ignore_patterns):
        assert repository == "some/model"
        for name in library.utils.filter_repo_objects(
            FILES, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return str(tmp_path)

    monkeypatch.setattr(library, "snapshot_download", download)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "taken"),
    [
        ("some/model:Q4_K_M", ["m-q4_k_m.gguf"]),
        ("hf.co/some/model:f16", ["m.F16.gguf"]),
        ("some/model:Q8_0", PARTS),
        ("some/model/m-Q4_K_S.gguf", ["m-Q4_K_S.gguf"]),
        (f"some/model/{PARTS[1]}", PARTS),
    ],
)
def test_only_the_file_that_is_meant_is_downloaded(snapshot, name, taken):
    assert fetch(name) == snapshot / taken[0]
    assert sorted(snapshot.rglob("*.gguf")) == [snapshot / each for each in taken]


@pytest.mark.parametrize(("kind", "words"), [("Q4_K", "no GGUF file"), ("Q2_K", "m-Q2_K.gguf, n-Q2_K.gguf; name one")])
def test_a_type_that_fits_no_file_or_several_is_refused(snapshot, kind, words):
    with pytest.raises(qsdk.QsdkError, match=words):
        fetch(f"some/model:{kind}")
