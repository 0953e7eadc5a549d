"""The block of a mixture of experts, from any of the ways in which checkpoints store one."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import Experts, LoadError, Op, Route, Weight

from .checkpoint import Checkpoint
from .decoder import Decoder


def route(logits: Op, count: int, normalise: bool = True) -> Op:
    if count > logits.width:
        raise LoadError(f"the config chooses {count} experts for each token, and there are only {logits.width}")
    return Route(logits, count, normalise)


def experts(decoder: Decoder, x: Op, shares: Op, count: int, name: str, inner: int) -> Op:
    shapes = {"gate_proj": (inner, x.width), "up_proj": (inner, x.width), "down_proj": (x.width, inner)}
    weights = (_stacked(decoder.checkpoint, name, part, shares.width, *shape) for part, shape in shapes.items())
    return Experts(decoder.config.activation, x, shares, count, *weights)


def _stacked(checkpoint: Checkpoint, name: str, part: str, number: int, rows: int, columns: int) -> Weight:
    """One matrix of every expert. Each may be a tensor, or all may be one, which `gate_up_proj` is for two."""
    if f"{name}.0.{part}.weight" in checkpoint:
        each = [checkpoint.weight(f"{name}.{expert}.{part}.weight", rows, columns) for expert in range(number)]
        return _joined(f"{name}.{part}", each)
    fused = part != "down_proj" and f"{name}.{part}" not in checkpoint
    whole = checkpoint.weight(f"{name}.{'gate_up_proj' if fused else part}", number, rows * (1 + fused), columns)
    start, source = rows if fused and part == "up_proj" else 0, whole.identity

    def read() -> NDArray[Any]:
        return whole.read().reshape(*whole.shape[:2], -1)[:, start : start + rows].reshape(number * rows, -1)

    identity = (lambda: f"{source()} {part}") if source else None
    return replace(whole, name=f"{name}.{part}", shape=(number * rows, columns), read=read, identity=identity)


def _joined(name: str, each: list[Weight]) -> Weight:
    if len({weight.format for weight in each}) > 1:
        raise LoadError(f"the experts' tensors in {name!r} differ in dtype")
    sources, (rows, columns) = [weight.identity for weight in each if weight.identity], each[0].shape
    identity = (lambda: " ".join(source() for source in sources)) if len(sources) == len(each) else None
    shape = len(each) * rows, columns
    return Weight(name, shape, each[0].format, lambda: np.concatenate([weight.read() for weight in each]), identity)
