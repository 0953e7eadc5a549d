"""Who runs in the next tick. It sees only integers: no tensors, no text, no I/O."""

from .scheduler import Job, Scheduler, Update

__all__ = ["Job", "Scheduler", "Update"]
