import pytest

from support.interpreter import cuda_device


@pytest.fixture
def device():
    opened = cuda_device()
    yield opened
    opened.close()
