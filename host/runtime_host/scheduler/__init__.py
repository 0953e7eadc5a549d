"""Who runs in the next tick. It sees only integers: no tensors, no text, no I/O."""

from .moves import ARRIVAL_BYTES, Move, Tier, hold, run_op
from .scheduler import Scheduler
from .tasks import Job, Update

__all__ = ["ARRIVAL_BYTES", "Job", "Move", "Scheduler", "Tier", "Update", "hold", "run_op"]
