"""From a model's name to an open Engine: find its files, find the plugins, and choose a backend."""

from .choice import choose_backend
from .engines import certify, check_engine
from .plugins import Listing, discover, explain
from .resolve import resolve

__all__ = ["Listing", "certify", "check_engine", "choose_backend", "discover", "explain", "resolve"]
