"""Reads a PEFT LoRA adapter, and finds a model's products by the names that adapters give them."""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveInt

from runtime_host.spec import FLOAT_TYPES, Graph, Linear, LoadError, Weight

from .checkpoint import Checkpoint, read_json
from .shards import read_files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD = "lm_head"
_ROOTS = re.compile(r"^(base_model\.|model\.|language_model\.|text_model\.)+")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights` have PEFT change the base model as it loads."""


class Config(BaseModel, extra="allow", allow_inf_nan=False):
    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True

    def unsupported(self) -> list[str]:
        """The settings that change what an adapter computes. PEFT names each new variant `use_*` or `*_config`."""
        training = ("eva_config", "megatron_config")
        others = ("alora_invocation_tokens", "layer_replication", "target_parameters")
        names = [
            name
            for name, value in (self.model_extra or {}).items()
            if value
            and name not in training
            and (name.startswith("use_") or name.endswith("_config") or name in others)
        ]
        return names + ["init_lora_weights"] * (self.init_lora_weights not in _PLAIN_STARTS)


class Pair(NamedTuple):
    down: Weight
    up: Weight
    scale: float


class Lora(NamedTuple):
    pairs: Mapping[str, Pair]
    """By the name in `sites`. They are in memory, so the files may change."""
    digest: str


def sites(graph: Graph) -> dict[str, Linear]:
    """A decoder's products by module, without the prefixes that differ between layouts: "layers.0.mlp.up_proj"."""
    head = graph.ops[-1]
    while not isinstance(head, Linear):
        head = head.sources[0]
    linears = (op for op in graph.ops if isinstance(op, Linear))
    return {HEAD if op is head else _ROOTS.sub("", op.weight.name).removesuffix(".weight"): op for op in linears}


def down_projection(layer: int) -> str:
    return f"layers.{layer}.mlp.down_proj"


def read_lora(folder: Path, base: Graph) -> Lora:
    """Every tensor is applied, or this raises LoadError."""
    config = read_json(folder / CONFIG, Config)
    if names := config.unsupported():
        raise LoadError(f"{CONFIG} sets {', '.join(names)}, which is not supported")
    tensors = read_files([folder / WEIGHTS])
    checkpoint, known = Checkpoint({}, tensors, f"the model with {CONFIG}"), sites(base)
    pairs: dict[str, Pair] = {}
    for module in sorted(name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")):
        site = _ROOTS.sub("", module)
        if site not in known or site in pairs:
            continue
        weight, name = known[site].weight, module.removeprefix("base_model.model.")
        rank = int(_setting(config.rank_pattern, name, config.r))
        scale = _setting(config.alpha_pattern, name, config.lora_alpha) / (
            math.sqrt(rank) if config.use_rslora else rank
        )
        down = _in_memory(checkpoint.weight(f"{module}.lora_A.weight", rank, weight.shape[1]))
        pairs[site] = Pair(down, _in_memory(checkpoint.weight(f"{module}.lora_B.weight", weight.shape[0], rank)), scale)
        # PEFT saves a copy of the head that it adapts.
        copy = f"{module}.base_layer.weight"
        if copy in tensors and np.array_equal(tensors[copy].read().astype(np.float32), weight.floats()):
            checkpoint.skip(copy)
    checkpoint.require_all_used()
    if not pairs:
        raise LoadError(f"{WEIGHTS} holds no tensors")
    digest = hashlib.sha256()
    for site, (down, up, scale) in sorted(pairs.items()):
        digest.update(repr((site, scale, down.shape, down.format, up.shape, up.format)).encode())
        digest.update(down.read().tobytes() + up.read().tobytes())
    return Lora(pairs, digest.hexdigest())


def _setting(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """The first pattern that matches the end of the module's name, from a dot."""
    try:
        return next((v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except re.error as error:
        raise LoadError(f"{CONFIG} has a pattern that is no regular expression: {error}") from error


def _in_memory(weight: Weight) -> Weight:
    values = weight.read()
    if weight.format not in FLOAT_TYPES or not np.isfinite(values.astype(np.float32)).all():
        raise LoadError(f"tensor {weight.name!r} is not all finite floats")
    return Weight(weight.name, weight.shape, weight.format, lambda: values)
