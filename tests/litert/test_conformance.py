import pytest

from support.litert_files import TINY


@pytest.mark.conformance("litert", model=TINY)
def test_conformance(conformance):
    conformance()
