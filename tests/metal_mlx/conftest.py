import pytest

from runtime_host_metal_mlx.device import MlxDevice


@pytest.fixture
def device():
    opened = MlxDevice()
    yield opened
    opened.close()
