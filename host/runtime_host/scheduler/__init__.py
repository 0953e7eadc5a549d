"""Who runs in the next tick. It sees only integers: no tensors, no text, no I/O."""

from .errands import Errand
from .moves import ARRIVAL_BYTES, Move, Tier, hold, run_op
from .scheduler import Scheduler
from .tasks import Job, News, Update

__all__ = ["ARRIVAL_BYTES", "Errand", "Job", "Move", "News", "Scheduler", "Tier", "Update", "hold", "run_op"]
