"""A server for local models. From Python, start with `runtime_host.load`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .chat.local import load

__all__ = ["load"]


def __getattr__(name: str) -> object:
    """Import on first use, so that workers, plugins and `--help` pay for nothing that they do not need."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .chat.local import load

    return load
