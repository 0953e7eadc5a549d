"""HTTP: one thin adapter for each protocol."""

from .app import create_app
from .guards import Access
from .logs import start_logs
from .receipts import Archivist, Clerk
from .server import serve

__all__ = ["Access", "Archivist", "Clerk", "create_app", "serve", "start_logs"]
