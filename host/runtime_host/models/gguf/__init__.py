"""GGUF files, shown to the architectures as the checkpoints that they were converted from."""

from .conversions import conversion_of, read_gguf
from .header import Header, Strings

__all__ = ["Header", "Strings", "conversion_of", "read_gguf"]
