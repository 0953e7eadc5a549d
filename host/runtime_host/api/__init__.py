"""HTTP: one thin adapter for each protocol."""

from .app import create_app
from .guards import Access, make_admin_key
from .receipts import Clerk
from .server import serve

__all__ = ["Access", "Clerk", "create_app", "make_admin_key", "serve"]
