"""Random low-rank pairs for `Adapt`, and what they should give."""

import numpy as np

from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import Adapt, Batch, Graph, Input, Segment, Weight

INPUTS, OUTPUTS = 150, 135
_rng = np.random.default_rng(0)
PAIRS = [
    (Weight.random("down", (rank, INPUTS), format, _rng), Weight.random("up", (OUTPUTS, rank), format, _rng), scale)
    for rank, format, scale in [(3, "bf16", 0.7), (19, "f32", -2.0), (8, "f16", 1.0)]
]
CHOICES = np.array([1, -1, 0, 2.9, 3, -0.5, np.nan, 0.5, 1e30, 1, 2], np.float32)
PRODUCT, X = (_rng.standard_normal((len(CHOICES), width), np.float32) for width in (OUTPUTS, INPUTS))
UNPAIRED = ~((CHOICES >= 0) & (len(PAIRS) > CHOICES))
PRODUCT[:, 0], X[UNPAIRED, 0] = -0.0, np.inf
"""Adding an update of zero, or multiplying one by zero, would show."""


def adapting(device, pairs=PAIRS):
    """A function that runs some of the rows."""
    op = Adapt(Input("product", OUTPUTS), Input("x", INPUTS), Input("choice", 1), *zip(*pairs, strict=True))
    program = compile_graph(Graph({"out": op}), device, len(CHOICES), 1)

    def run(rows=slice(None), choices=CHOICES):
        inputs = {"product": PRODUCT[rows], "x": X[rows], "choice": choices[rows, None]}
        return program(Batch([Segment(0, len(X[rows]), {})], inputs=inputs)).outputs["out"]

    return run


def assert_adapted(results):
    assert results[UNPAIRED].tobytes() == PRODUCT[UNPAIRED].tobytes()
    for row in np.flatnonzero(~UNPAIRED):
        down, up, scale = PAIRS[int(CHOICES[row])]
        update = up.floats() @ (scale * down.floats().astype(np.float64) @ X[row])
        np.testing.assert_allclose(results[row], PRODUCT[row] + update, atol=2e-4)
