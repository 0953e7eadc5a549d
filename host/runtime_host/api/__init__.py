"""HTTP: one thin adapter for each protocol."""

from .app import create_app
from .guards import Access, make_admin_key
from .logs import start_logs
from .receipts import Archivist, Clerk
from .server import serve

__all__ = ["Access", "Archivist", "Clerk", "create_app", "make_admin_key", "serve", "start_logs"]
