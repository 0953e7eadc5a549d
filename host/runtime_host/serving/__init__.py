"""One worker process for each model, holding its Engine and its scheduler."""

from .wire import Loaded, Progress, Token
from .worker import Listener, Unavailable, Worker

__all__ = ["Listener", "Loaded", "Progress", "Token", "Unavailable", "Worker"]
