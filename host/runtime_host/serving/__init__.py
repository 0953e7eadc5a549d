"""One worker process for each model, holding its Engine and its scheduler."""

from .tickets import Listener
from .wire import Loaded, Progress, Token, Unavailable
from .worker import Gauges, Limits, Worker

__all__ = ["Gauges", "Limits", "Listener", "Loaded", "Progress", "Token", "Unavailable", "Worker"]
