"""Ops that keep no state and have no matrix, and the mixture of experts."""

import math
from collections.abc import Callable, Mapping

import mlx.core as mx

from runtime_host.spec import Route

from .matrices import Matrix

MAPS: Mapping[str, Callable[..., mx.array]] = {
    "add": mx.add,
    "sub": mx.subtract,
    "mul": mx.multiply,
    "div": mx.divide,
    "max": mx.maximum,
    "less": mx.less,
    "exp": mx.exp,
    "log": mx.log,
    "sqrt": mx.sqrt,
}
ACTIVATIONS: Mapping[str, Callable[[mx.array], mx.array]] = {
    "silu": lambda x: x * mx.sigmoid(x),
    "sigmoid": lambda x: mx.sigmoid(x),
    "softplus": lambda x: mx.logaddexp(x, 0),
    "tanh": lambda x: mx.tanh(x),
    "gelu": lambda x: x * (1 + mx.erf(x * math.sqrt(0.5))) / 2,
    "gelu_tanh": lambda x: x * mx.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
}
Gate = Callable[[mx.array, mx.array], mx.array]


def gate(function: str) -> Gate:
    return lambda x, up: ACTIVATIONS[function](x.astype(mx.float32)) * up


def turn(x: mx.array, partner: mx.array, cosines: mx.array, sines: mx.array) -> mx.array:
    return x * cosines + partner * sines


def spread_angles(angles: mx.array) -> tuple[mx.array, mx.array]:
    """The cosines and the signed sines, to multiply heads of shape (rows, heads, 2, half)."""
    cosines, sines = mx.split(angles.astype(mx.float32).reshape(len(angles), 1, 2, -1), 2, axis=2)
    return cosines, mx.concatenate([-sines, sines], axis=2)


def route(op: Route, logits: mx.array) -> mx.array:
    odds = mx.exp(logits - logits.max(axis=1, keepdims=True))
    kept = odds * (mx.argsort(mx.argsort(-logits)) < op.count)
    return kept / (kept if op.normalise else odds).sum(axis=1, keepdims=True)


def mix_experts(count: int, gated: Gate, matrices: list[Matrix], x: mx.array, shares: mx.array) -> mx.array:
    """Each row runs once for each of its experts. The runs are sorted by expert, so that each matrix is read once."""
    experts, (gates, ups, downs) = shares.shape[1], matrices
    chosen = mx.argsort(mx.where(mx.isnan(shares), -1, shares == 0))[:, :count]
    order = mx.argsort(chosen.flatten())
    inputs, routes = x[order // count][:, None], chosen.flatten()[order]
    hidden = gated(gates.routed(inputs, experts, routes), ups.routed(inputs, experts, routes))
    results = downs.routed(hidden, experts, routes)[mx.argsort(order)].reshape(len(x), count, -1)
    return (results * mx.take_along_axis(shares, chosen, 1)[..., None]).sum(axis=1)
