"""The formats that only GGUF files hold, against the gguf package's dequantiser, in every instruction set."""

import numpy as np
import pytest

from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import Batch, Embed, Graph, Input, Linear, Segment, Weight
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.forms.schemes import SCHEMES
from support.emulation import ISAS

EVERYWHERE = ["q4_k", "q5_k", "q6_k"]
"""Between them they use all that an instruction set changes. The rest differ in how they are packed."""
CASES = [(isa, format) for isa in ISAS for format in (SCHEMES if isa is ISAS[0] else EVERYWHERE)]


@pytest.mark.parametrize(("isa", "format"), CASES, ids=lambda value: getattr(value, "name", value))
def test_products_and_lookups_are_right_and_the_same_for_every_number_of_rows(isa, format, monkeypatch):
    monkeypatch.setattr("runtime_host_cpu_amx.forms.quantised._PACKED_AT_ONCE", 2 * 32 * 512)
    rng, device = np.random.default_rng(0), CpuDevice(2, isa)
    assert format in device.formats
    weight = Weight.random("w", (75, 512), format, rng)
    whole = rng.integers(-127, 128, (35, 16, 32))
    whole[:, :, 0], whole[0], whole[1] = 127, 127, -127
    x = (whole * 2.0 ** rng.integers(-9, -5, (35, 16, 1))).reshape(35, 512).astype(np.float32)
    tokens = rng.permutation(75)[:35].tolist()
    program = compile_graph(Graph({"y": Linear(Input("x", 512), weight), "w": Embed(weight)}), device, 35, 1)

    def run(rows):
        return program(Batch([Segment(0, rows, {})], tokens[-rows:], inputs={"x": x[-rows:]})).outputs

    outputs = run(35)
    np.testing.assert_array_equal(outputs["w"], weight.floats()[tokens])
    np.testing.assert_allclose(outputs["y"], x.astype(np.float64) @ weight.floats().T, atol=2e-4)
    for rows in range(1, 35):
        np.testing.assert_array_equal(run(rows)["y"], outputs["y"][-rows:])
    device.close()
