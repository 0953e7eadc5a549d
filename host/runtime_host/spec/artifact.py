"""A model's files."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Artifact:
    """A model's files on this machine."""

    path: Path
    runtime_class: str = "safetensors"
