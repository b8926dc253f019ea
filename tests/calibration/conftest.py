import pytest

from qsdk._integrations.transformers import samples


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    monkeypatch.setattr(samples, "TOKENS", 512)
    monkeypatch.setattr(samples, "LENGTH", 8)
