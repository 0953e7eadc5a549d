"""A model's files."""

from dataclasses import dataclass
from pathlib import Path

GRAPH_CLASSES = frozenset({"safetensors", "llama-cpp"})
"""The runtime classes that the host turns into Graphs, and so every Device reads."""


@dataclass(frozen=True)
class Artifact:
    """A model's files on this machine."""

    path: Path
    runtime_class: str = "safetensors"
