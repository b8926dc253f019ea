import pytest


@pytest.fixture(scope="module")
def server():
    from served import served, tiny_service

    with served(tiny_service()) as running:
        yield running
