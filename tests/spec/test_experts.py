"""Routing and experts against torch, which runs each row's experts one by one."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from runtime_host.spec import Experts, Route, Weight
from support.running import evaluate


def routed(logits, count, normalise):
    odds, chosen = logits.softmax(1).sort(dim=1, descending=True, stable=True)
    odds, chosen = odds[:, :count], chosen[:, :count]
    return torch.zeros_like(logits).scatter(1, chosen, odds / odds.sum(1, True) if normalise else odds)


class Mixture:
    def __init__(self, experts, count, width, inner, formats=("f32",) * 3, rows=45):
        torch.manual_seed(0)
        shapes = [(experts * inner, width)] * 2 + [(experts * width, inner)]
        matrices = (Weight.of("matrix", torch.randn(shape).numpy() / shape[1] ** 0.5) for shape in shapes)
        self.weights = [matrix.converted(format) for matrix, format in zip(matrices, formats, strict=True)]
        self.count, self.x = count, torch.randn(rows, width)
        self.shares = routed(torch.randn(rows, experts) + torch.linspace(-3, 3, experts), count, True)

    def run(self, device, rows=slice(None)):
        def build(x, shares):
            return Experts("silu", x, shares, self.count, *self.weights)

        return evaluate(device, build, self.x[rows], self.shares[rows])

    def expected(self):
        gate, up, down = (torch.tensor(w.floats()).unflatten(0, (self.shares.shape[1], -1)) for w in self.weights)
        out = torch.zeros_like(self.x)
        for row, expert in self.shares.nonzero():
            x = self.x[row]
            out[row] += self.shares[row, expert] * down[expert] @ (functional.silu(gate[expert] @ x) * (up[expert] @ x))
        return out.numpy()


@pytest.mark.parametrize(("width", "count", "normalise"), [(6, 2, True), (70, 8, False), (32, 32, True)])
def test_route(device, width, count, normalise):
    torch.manual_seed(0)
    logits = torch.randn(9, width) * 3
    logits[:4], logits[4] = logits[:4].round(), 200  # Ties.
    actual = evaluate(device, lambda x: Route(x, count, normalise), logits)
    np.testing.assert_allclose(actual, routed(logits, count, normalise), rtol=1e-5)


@pytest.mark.parametrize("sizes", [(5, 2, 40, 12), (40, 3, 64, 96), (2, 2, 32, 32)])
def test_experts(device, sizes):
    mixture = Mixture(*sizes)
    mixture.shares[3], mixture.shares[4] = 0, -mixture.shares[4]
    np.testing.assert_allclose(mixture.run(device), mixture.expected(), atol=1e-5)


@pytest.mark.parametrize("formats", [("bf16",) * 3, ("q4_0", "q4_0", "q8_0"), ("f16", "q8_0", "bf16")], ids="+".join)
def test_formats_may_differ_and_bits_do_not_depend_on_the_batch(device, formats):
    mixture = Mixture(6, 2, 64, 32, formats)
    whole = mixture.run(device)
    np.testing.assert_allclose(whole, mixture.expected(), atol=0.05)
    for rows in (slice(7, 8), slice(30, 45)):
        assert mixture.run(device, rows).tobytes() == whole[rows].tobytes()


def test_a_nan_spoils_its_own_row_and_no_other(device):
    mixture = Mixture(6, 2, 32, 32, rows=4)
    logits = torch.randn(4, 6)
    logits[1], logits[2, 3] = torch.nan, torch.nan
    mixture.shares = torch.tensor(evaluate(device, lambda x: Route(x, 2, True), logits))
    actual = mixture.run(device)
    assert np.isnan(actual[1:3]).all()
    np.testing.assert_allclose(actual[::3], mixture.expected()[::3], atol=1e-5)
