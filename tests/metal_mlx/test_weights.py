"""Every format that the Device reads, against the values that the gguf library and MLX itself decode."""

import mlx.core as mx
import numpy as np
import pytest

from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import Batch, Embed, Graph, Input, Linear, Segment, Weight
from runtime_host_metal_mlx.device import MlxDevice
from runtime_host_metal_mlx.packing import MLX_FORMATS


@pytest.mark.parametrize("format", sorted(MlxDevice.formats))
def test_rows_and_products_keep_the_stored_values(device, format):
    rng = np.random.default_rng(0)
    weight, x = Weight.random("w", (37, 512), format, rng), rng.standard_normal((3, 512), np.float32)
    program = compile_graph(Graph({"rows": Embed(weight), "product": Linear(Input("x", 512), weight)}), device, 3, 1)
    outputs = program(Batch([Segment(0, 3, {})], [36, 0, 5], inputs={"x": x})).outputs

    np.testing.assert_allclose(outputs["rows"], weight.floats()[[36, 0, 5]], atol=1e-6, rtol=1e-6)
    np.testing.assert_allclose(
        outputs["product"], x @ weight.floats().T, atol={"bf16": 0.4, "f16": 0.05}.get(format, 2e-4)
    )


@pytest.mark.parametrize("format", sorted(MLX_FORMATS))
def test_the_contract_decodes_groups_as_mlx_does(format):
    bits, size = map(int, format.removeprefix("mlx").split("_"))
    words, scales, biases = mx.quantize(mx.random.normal((5, 256), key=mx.random.key(0)), size, bits)
    fields = [np.array(part).view(np.uint8).reshape(scales.size, -1) for part in (scales, biases, words)]
    weight = Weight("w", (5, 256), format, lambda: np.hstack(fields).reshape(5, -1))
    np.testing.assert_allclose(weight.floats(), mx.dequantize(words, scales, biases, size, bits), atol=1e-6)
