import pytest

import qsdk


@pytest.fixture(autouse=True)
def on_sim(fresh_dispatch):
    qsdk.set_backend("sim")
