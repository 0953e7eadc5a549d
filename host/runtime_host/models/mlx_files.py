"""Reads the folders that mlx-lm and mlx-vlm write, quantised or not."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from runtime_host.spec import FLOAT_TYPES, LoadError

from .checkpoint import Checkpoint, Tensor, validate

STACKED = re.compile(r"(?:switch_mlp|experts\.switch_glu)\.(\w+)\.weight$")
SHIFTED = re.compile(r"(_layernorm|model\.norm|[qk]_norm)\.weight$")
"""Qwen3.5 scales by 1 plus these. mlx-lm stores the sum."""


class Grouping(BaseModel):
    mode: Literal["affine"] = "affine"
    bits: Literal[2, 3, 4, 5, 6, 8]
    group_size: Literal[32, 64, 128]


def has_mlx_layout(tensors: Mapping[str, Tensor]) -> bool:
    """An unquantised folder's config has no mark, but MLX stacks experts and lays out convolutions in its own way."""
    return any(STACKED.search(name) or _is_mlx_convolution(name, tensor) for name, tensor in tensors.items())


def _is_mlx_convolution(name: str, tensor: Tensor) -> bool:
    return name.endswith("linear_attn.conv1d.weight") and tensor.shape[2:] == (1,)


def read_mlx(fields: Mapping[str, Any], stored: Mapping[str, Tensor]) -> Checkpoint:
    tensors = {}
    for name, tensor in _join_groups(stored, fields["quantization"] or {}).items():
        if fields["model_type"].startswith("qwen3_5"):
            tensor = _as_published(name, tensor)
        tensors[STACKED.sub(r"experts.\1", name)] = tensor
    return Checkpoint(fields, tensors, quantised=bool(fields["quantization"]))


def _as_published(name: str, tensor: Tensor) -> Tensor:
    if _is_mlx_convolution(name, tensor):
        shape = tensor.shape[0], 1, tensor.shape[1]
        return tensor._replace(shape=shape, read=lambda: tensor.read().reshape(shape))
    if SHIFTED.search(name) and tensor.dtype in FLOAT_TYPES:
        return Tensor(
            tensor.shape, "f32", lambda: tensor.read().astype(np.float32) - 1, lambda: f"{tensor.identity()} less 1"
        )
    return tensor


def _join_groups(tensors: Mapping[str, Tensor], quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    """A matrix is three tensors: codes, scales and biases. It may have its own entry in `quantization`."""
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
