"""Weights in MLX's memory, and their products."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

from runtime_host.spec import Adapt, Format, Weight

from .packing import MLX_FORMATS, SMALLEST_GROUP, SPLITTERS, repack

TYPES: Mapping[str, mx.Dtype] = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}
FORMATS: frozenset[Format] = frozenset({"f16", "bf16", *SPLITTERS, *MLX_FORMATS})


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


class Dense:
    """MLX gives a product in its operands' type, so with 16-bit weights the result is rounded to 16 bits too."""

    def __init__(self, weight: Weight) -> None:
        self.dtype = TYPES[weight.format]
        """What the inputs of a product must be."""
        self._values = mx.array(np.ascontiguousarray(weight.read()).view(np.uint8)).view(self.dtype)
        mx.eval(self._values)

    def rows(self, indices: mx.array) -> mx.array:
        return self._values[indices]

    def product(self, x: mx.array) -> mx.array:
        return x @ self._values.T

    def routed(self, x: mx.array, experts: int, chosen: mx.array) -> mx.array:
        """Each of `x`, of shape (rows, 1, inputs), times the part of the matrix that `chosen` names. It is sorted."""
        parts = mx.unflatten(self._values, 0, (experts, -1)).swapaxes(1, 2)
        dtype = self.dtype if on_gpu() else mx.float32  # On a CPU, MLX has this product in float32 alone.
        return mx.gather_mm(x.astype(dtype), parts, rhs_indices=chosen, sorted_indices=True)


class Quantised:
    dtype = mx.float32

    def __init__(self, weight: Weight) -> None:
        words, scales, biases, bits, self._size = repack(weight.read(), weight.format)
        self._parts = mx.array(words), mx.array(scales), mx.array(biases)
        self._layout: dict[str, Any] = {"group_size": max(self._size, SMALLEST_GROUP), "bits": bits}

    def rows(self, indices: mx.array) -> mx.array:
        words, scales, biases = (part[indices] for part in self._parts)
        values = mx.dequantize(words, scales, biases, **self._layout)
        return mx.unflatten(values, 1, (-1, self._layout["group_size"]))[..., : self._size].flatten(1)

    def product(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(self._padded(x), *self._parts, **self._layout)

    def routed(self, x: mx.array, experts: int, chosen: mx.array) -> mx.array:
        words, scales, biases = (mx.unflatten(part, 0, (experts, -1)) for part in self._parts)
        x = self._padded(x.astype(self.dtype))
        return mx.gather_qmm(x, words, scales, biases, rhs_indices=chosen, sorted_indices=True, **self._layout)

    def _padded(self, x: mx.array) -> mx.array:
        if self._size >= SMALLEST_GROUP:
            return x
        groups = mx.unflatten(x, -1, (-1, self._size))
        return mx.concatenate([groups, mx.zeros_like(groups)], axis=-1).flatten(-2)


Matrix = Dense | Quantised


def load_matrix(weight: Weight) -> Matrix:
    return Dense(weight) if weight.format in TYPES else Quantised(weight)


class Matrices:
    """Those that the programs of one Device share. Each lasts for as long as a program uses it."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[Weight, Matrix] = WeakValueDictionary()

    def __call__(self, weight: Weight) -> Matrix:
        return self._held.get(weight) or self._held.setdefault(weight, load_matrix(weight))


class Pairs:
    """Low-rank adapters in float32, padded to the largest rank so that one gathered product serves every row."""

    def __init__(self, op: Adapt) -> None:
        rank = max(down.shape[0] for down in op.downs)
        self._downs, self._ups = (
            mx.array(np.stack([np.pad(x, ((0, rank - len(x)), (0, 0))) for x in matrices]))
            for matrices in ([down.floats() for down in op.downs], [up.floats().T for up in op.ups])
        )
        self._scales = mx.array(np.array(op.scales, np.float32))

    def adapt(self, product: mx.array, x: mx.array, choice: mx.array) -> mx.array:
        """A row with no pair runs the first, and its result is dropped."""
        chosen = (choice >= 0) & (choice < len(self._scales))
        numbers = mx.where(chosen, choice, 0).astype(mx.uint32).flatten()
        hidden = mx.gather_mm(x[:, None], self._downs.swapaxes(1, 2), rhs_indices=numbers)
        update = mx.gather_mm(hidden * self._scales[numbers][:, None, None], self._ups, rhs_indices=numbers)
        return mx.where(chosen, product + update[:, 0], product)
