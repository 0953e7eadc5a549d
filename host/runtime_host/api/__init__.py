"""HTTP: one thin adapter for each protocol."""

from .app import create_app
from .guards import Access
from .server import serve

__all__ = ["Access", "create_app", "serve"]
