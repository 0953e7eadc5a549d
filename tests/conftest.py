import pytest

from runtime_host.verify.reference import ReferenceDevice

DEVICES = {"reference": ReferenceDevice}


@pytest.fixture(params=DEVICES)
def device(request):
    """Each Device in turn, newly opened."""
    opened = DEVICES[request.param]()
    yield opened
    opened.close()
