import pytest

import qsdk


@pytest.fixture(autouse=True)
def on_npu(fresh_dispatch):
    qsdk.set_backend("npu")
