"""Checkpoints become Graphs. Each architecture is one module, named as the `model_type` in its config.json."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from runtime_host.spec import LoadError

from . import gemma3, gemma4, idefics3, llama, mistral, qwen2, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, smollm3
from .checkpoint import Checkpoint, read_json
from .decoder import Model
from .gguf import read_gguf
from .mlx_files import has_mlx_layout, read_mlx
from .shards import read_shards

__all__ = ["ARCHITECTURES", "Model", "load_model"]

ARCHITECTURES = {
    "gemma3": gemma3.build,
    "gemma3_text": gemma3.build,
    "gemma4": gemma4.build,
    "gemma4_text": gemma4.build,
    "gemma4_unified": gemma4.build_unified,
    "gemma4_unified_text": gemma4.build_unified,
    "llama": llama.build,
    "mistral": mistral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5": qwen3_5.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_5_moe": qwen3_5_moe.build,
    "qwen3_5_moe_text": qwen3_5_moe.build,
    "qwen3_moe": qwen3_moe.build,
    "smollm3": smollm3.build,
}
SIGHTED = {"idefics3": idefics3.build, "smolvlm": idefics3.build}
"""Those that read images. They need their folder, which says how an image is cut."""
TRAINING_LEFTOVERS = re.compile(
    r"(^|\.)(rotary_emb\w*\.(\w*inv_freq|cos_cached|sin_cached)|(v_head|value_head)\..+|_extra_state)$"
)
"""Tensors that no logit depends on: rope's buffers, the value head of RLHF, and Transformer Engine's state."""


class Identity(BaseModel, extra="allow"):
    model_type: str
    quantization_config: dict[str, object] | None = None
    quantization: dict[str, object] | None = None
    """mlx-lm's."""


def load_model(path: Path, context: int | None = None) -> Model:
    """Describe the model at a path, or raise LoadError. The weights stay on disk until a Device reads them."""
    checkpoint = read_gguf(path) if path.is_file() else read_folder(path, [*ARCHITECTURES, *SIGHTED])
    kind = checkpoint.config(Identity).model_type
    model = SIGHTED[kind](checkpoint, context, path) if kind in SIGHTED else ARCHITECTURES[kind](checkpoint, context)
    checkpoint.require_all_used()
    return replace(model, precision=checkpoint.format)


def read_folder(folder: Path, known: Collection[str] = ARCHITECTURES) -> Checkpoint:
    identity = read_json(folder / "config.json", Identity)
    if identity.model_type not in known:
        raise LoadError(f"unknown architecture {identity.model_type!r}; the known ones are {', '.join(known)}")
    if identity.quantization_config and not identity.quantization:
        method = identity.quantization_config.get("quant_method", "unnamed")
        raise LoadError(f"quantization_config ({method!r}) is not supported; use the model's unquantised checkpoint")
    tensors = {name: tensor for name, tensor in read_shards(folder).items() if not TRAINING_LEFTOVERS.search(name)}
    if unmerged := next((name for name in tensors if ".lora_A." in name), None):
        raise LoadError(f"tensor {unmerged!r} is of an adapter that was not merged; save after merge_and_unload()")
    if identity.quantization or has_mlx_layout(tensors):
        return read_mlx(identity.model_dump(), tensors)
    return Checkpoint(identity.model_dump(), tensors)
