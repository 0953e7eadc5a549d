"""Reads a PEFT LoRA adapter, and finds a model's products by the names that adapters give them."""

import hashlib
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveInt

from runtime_host.spec import FLOAT_TYPES, Embed, Graph, Linear, LoadError, Weight

from .checkpoint import Checkpoint, Tensor, read_json
from .decoder import UNUSED_TOWERS
from .lora_files import CONFIG, WEIGHTS, is_unchanged, require_peft_files
from .shards import read_files

HEAD = "lm_head"
MERGE = "If this is its base, merge the adapter with PEFT's merge_and_unload(), and run the result"
_ROOTS = re.compile(r"^(base_model\.|model\.|module\.|language_model\.|text_model\.)+")
_ADAPTER_NAME = re.compile(r"(\.(?:lora_[AB]|modules_to_save))\.[^.]+(?=\.weight$)")
"""A state dict that was saved without PEFT's help has the adapter's name, mostly "default", in its keys."""
_COPY = re.compile(r"(.+?)(?:\.(?:base_layer|modules_to_save|original_module))?\.weight")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights` have PEFT change the base model as it loads."""

log = logging.getLogger(__name__)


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
        training = [f"{name}_config" for name in ("eva", "corda", "loftq", "lora_ga", "megatron", "runtime")]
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
    """Every tensor that would change a reply is applied, or this raises LoadError."""
    require_peft_files(folder)
    config = read_json(folder / CONFIG, Config)
    if names := config.unsupported():
        raise LoadError(f"{CONFIG} sets {', '.join(names)}, which is not supported")
    stored = read_files([folder / WEIGHTS])
    tensors = {_ADAPTER_NAME.sub(r"\1", name): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise LoadError(f"{WEIGHTS} holds several adapters. Save one of them with save_pretrained()")
    if not any(math.prod(tensor.shape) for tensor in tensors.values()):
        raise LoadError(f"{WEIGHTS} holds no weights, as when ZeRO-3 or FSDP saves without gathering them")
    checkpoint, known = Checkpoint({}, tensors, f"the model with {CONFIG}"), sites(base)
    pairs: dict[str, Pair] = {}
    for module in sorted(name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")):
        site = _ROOTS.sub("", module)
        if site not in known or site in pairs:
            # B starts at zero, and stays so in a module that training never ran.
            if (up_tensor := tensors.get(f"{module}.lora_B.weight")) and not up_tensor.read().any():
                checkpoint.skip(f"{module}.lora_[AB].weight")
            continue
        weight = known[site].weight
        rank = int(_setting(config.rank_pattern, module, config.r))
        scale = _setting(config.alpha_pattern, module, config.lora_alpha) / (
            math.sqrt(rank) if config.use_rslora else rank
        )
        down = _in_memory(checkpoint.weight(f"{module}.lora_A.weight", rank, weight.shape[1]))
        pairs[site] = Pair(down, _in_memory(checkpoint.weight(f"{module}.lora_B.weight", weight.shape[0], rank)), scale)
    checkpoint.skip(*UNUSED_TOWERS, *_unchanged_copies(tensors, base))
    try:
        checkpoint.require_all_used()
    except LoadError as error:
        raise LoadError(f"{error}. Only LoRA on linear layers is applied. {MERGE}") from error
    if not pairs:
        raise LoadError(f"{WEIGHTS} adapts no layer of the text model")
    digest = hashlib.sha256()
    for site, (down, up, scale) in sorted(pairs.items()):
        digest.update(repr((site, scale, down.shape, down.format, up.shape, up.format)).encode())
        digest.update(down.read().tobytes() + up.read().tobytes())
    return Lora(pairs, digest.hexdigest())


def _unchanged_copies(tensors: Mapping[str, Tensor], base: Graph) -> list[str]:
    """PEFT saves the embeddings and the head whole if they were targeted or resized. A changed one is a LoadError."""
    tables = {op.table.name: op.table for op in base.ops if isinstance(op, Embed)}
    matrices = {name: op.weight for name, op in sites(base).items()}
    matrices["embed_tokens"] = matrices[HEAD]  # A tied checkpoint may store only the head.
    matrices |= {_ROOTS.sub("", name).removesuffix(".weight"): weight for name, weight in tables.items()}
    copies = []
    for name, tensor in tensors.items():
        if not (match := _COPY.fullmatch(name)) or not (weight := matrices.get(_ROOTS.sub("", match[1]))):
            continue
        if not is_unchanged(tensor, weight):
            grown = tensor.shape[1:] == weight.shape[1:] and tensor.shape[0] > weight.shape[0]
            change = f"grows the vocabulary from {weight.shape[0]} to {tensor.shape[0]}" if grown else "was changed"
            raise LoadError(f"its copy of tensor {name!r} {change}, and cannot replace the model's own. {MERGE}")
        if weight.format not in FLOAT_TYPES:
            log.warning(
                "An adapter's %s equals the model's within %s's rounding, and is not used.", name, weight.format
            )
        copies.append(name)
    return copies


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
