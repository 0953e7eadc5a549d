"""Checkpoints become Graphs. Each architecture is one module, named as the `model_type` in its config.json."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from runtime_host.spec import LoadError

from . import llama, mistral, qwen2, qwen3
from .checkpoint import Checkpoint, read_json
from .decoder import Model
from .shards import read_shards

__all__ = ["ARCHITECTURES", "Model", "load_model"]

ARCHITECTURES = {"llama": llama.build, "mistral": mistral.build, "qwen2": qwen2.build, "qwen3": qwen3.build}


class Identity(BaseModel, extra="allow"):
    model_type: str
    quantization_config: dict[str, object] | None = None


def load_model(path: Path, context: int | None = None) -> Model:
    """Describe the model at a path, or raise LoadError. The weights stay on disk until a Device reads them."""
    checkpoint = _read_folder(path)
    model = ARCHITECTURES[checkpoint.config(Identity).model_type](checkpoint, context)
    checkpoint.require_all_used()
    return replace(model, precision=checkpoint.format)


def _read_folder(folder: Path) -> Checkpoint:
    identity = read_json(folder / "config.json", Identity)
    if identity.model_type not in ARCHITECTURES:
        raise LoadError(f"unknown architecture {identity.model_type!r}; the known ones are {', '.join(ARCHITECTURES)}")
    if identity.quantization_config:
        method = identity.quantization_config.get("quant_method", "unnamed")
        raise LoadError(f"quantization_config ({method!r}) is not supported; use the model's unquantised checkpoint")
    return Checkpoint(identity.model_dump(), read_shards(folder))
