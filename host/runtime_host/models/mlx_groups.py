"""Reads the matrices that mlx-lm has quantised. It stores each as three tensors: its codes, scales and biases."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from runtime_host.spec import FLOAT_TYPES, LoadError

from .checkpoint import Tensor, validate


class Grouping(BaseModel):
    mode: Literal["affine"] = "affine"
    bits: Literal[2, 3, 4, 5, 6, 8]
    group_size: Literal[32, 64, 128]


def join_groups(tensors: Mapping[str, Tensor], quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors, with each three made one. `quantization` is config.json's, where a matrix may have its own entry."""
    joined = dict(tensors)
    for stem in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        own = quantization.get(stem)
        grouping = validate(own if isinstance(own, dict) else quantization, Grouping, "config.json: quantization")
        if missing := {f"{stem}.weight", f"{stem}.biases"} - joined.keys():
            raise LoadError(f"the checkpoint lacks tensor {min(missing)!r}")
        parts = (joined.pop(f"{stem}.{part}") for part in ("weight", "scales", "biases"))
        joined[f"{stem}.weight"] = _join(stem, grouping, *parts)
    return joined


def _join(stem: str, grouping: Grouping, codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    bits, size = grouping.bits, grouping.group_size
    *rows, groups = scales.shape or (0,)
    typed = codes.dtype == "U32" and scales.dtype in FLOAT_TYPES and biases.dtype in FLOAT_TYPES
    if not typed or biases.shape != scales.shape or codes.shape != (*rows, groups * size * bits // 32):
        raise LoadError(f"the tensors of {stem!r} are not {bits}-bit codes in groups of {size}, as config.json says")

    def read() -> NDArray[Any]:
        fields = [scales.read().astype(np.float32), biases.read().astype(np.float32), codes.read()]
        return np.concatenate([x.view(np.uint8).reshape(*rows, groups, -1) for x in fields], -1).reshape(*rows, -1)

    def identity() -> str:
        return " ".join(part.identity() for part in (codes, scales, biases))

    return Tensor((*rows, groups * size), f"mlx{bits}_{size}", read, identity)
