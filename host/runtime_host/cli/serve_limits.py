"""How much work `serve` takes on, and for how long."""

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from runtime_host.serving import Limits


class Seconds(click.FloatRange):
    name = "number of seconds"

    def __init__(self) -> None:
        super().__init__(0, 10**9)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a {self.name}.", param, ctx)
        return seconds

    def _describe_range(self) -> str:
        return f"from {self.min:,} to {self.max:,}"


SECONDS: dict[str, Any] = {"type": Seconds(), "metavar": "SECONDS"}
LIMIT_FLAGS: dict[str, dict[str, Any]] = {
    "--max-queue": {
        "type": click.IntRange(min=0),
        "metavar": "N",
        "default": 1024,
        "help": "How many replies may wait for each model. More get 429.",
    },
    "--queue-timeout": {
        **SECONDS,
        "default": 600,
        "help": "The longest wait for a lane or a load. 0 is no limit.",
    },
    "--request-timeout": {**SECONDS, "default": 0, "help": "The longest that a request may take. 0 is no limit."},
    "--hang-timeout": {
        **SECONDS,
        "default": 120,
        "help": "Replace a busy worker silent this long. 0 is never.",
    },
    "--drain-timeout": {**SECONDS, "default": 30, "help": "How long open requests get to finish after SIGTERM."},
}


def limits(flags: SimpleNamespace) -> "Limits":
    from runtime_host.serving import Limits

    seconds = flags.queue_timeout, flags.request_timeout, flags.hang_timeout
    return Limits(flags.max_queue, *(each or math.inf for each in seconds))
