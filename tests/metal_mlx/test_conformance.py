import pytest


@pytest.mark.conformance("metal_mlx")
def test_conformance(conformance):
    conformance()
