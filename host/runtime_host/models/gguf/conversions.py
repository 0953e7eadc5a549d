"""Which GGUF architectures there are."""

from pathlib import Path

from runtime_host.spec import LoadError

from ..checkpoint import Checkpoint
from .base import Conversion
from .gemma import Gemma3, Gemma4
from .header import Header
from .llama import Llama, SmolLM3
from .qwen import Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe

CONVERSIONS: dict[str, type[Conversion]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "smollm3": SmolLM3,
}
"""By `general.architecture`. Mistral's files say "llama"."""


def conversion_of(header: Header) -> type[Conversion]:
    path, metadata = header.file.path, header.metadata
    if metadata.get("split.no"):
        raise LoadError(f"{path} is a later part of a split model; name the first")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise LoadError(f"{path} is no model: its general.type is {kind!r}")
    if (name := str(metadata.get("general.architecture"))) not in CONVERSIONS:
        raise LoadError(f"unknown GGUF architecture {name!r}; the known ones are {', '.join(CONVERSIONS)}")
    return CONVERSIONS[name]


def read_gguf(path: Path) -> Checkpoint:
    header = Header(path)
    return conversion_of(header)(header).checkpoint()
