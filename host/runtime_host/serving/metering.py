"""How long a model has been in memory, and what that comes to at an hourly price."""

import time
from datetime import UTC, datetime
from decimal import ROUND_UP, Decimal

HOUR_MILLIS = 3_600_000
MICRODOLLAR = Decimal("0.000001")


class Meter:
    """It runs from the start of a load to the end of the unload, and adds up a model's stays."""

    def __init__(self, hourly: Decimal | None = None, cap: Decimal | None = None) -> None:
        self.hourly, self.cap = hourly, cap
        self.started_at: datetime | None = None
        self.stopped_at: datetime | None = None
        self._seconds = 0.0
        self._since: float | None = None

    @property
    def running(self) -> bool:
        return self._since is not None

    @property
    def seconds(self) -> float:
        return self._seconds + (0 if self._since is None else time.monotonic() - self._since)

    @property
    def seconds_left(self) -> float | None:
        """Until the cap, if there is one to reach."""
        return float(self.cap / self.hourly * 3600) - self.seconds if self.cap and self.hourly else None

    @property
    def exhausted(self) -> bool:
        return (left := self.seconds_left) is not None and left <= 0

    def charge(self, millis: int) -> Decimal | None:
        """Never above the cap, though requests that are open when it is reached run to their end."""
        if self.hourly is None:
            return None
        charge = (self.hourly * millis / HOUR_MILLIS).quantize(MICRODOLLAR, ROUND_UP)
        return self.cap if self.cap and (self.exhausted or charge > self.cap) else charge

    def start(self) -> None:
        if not self.running:
            self._since, self.stopped_at = time.monotonic(), None
            self.started_at = self.started_at or datetime.now(UTC)

    def stop(self) -> None:
        if self.running:
            self._seconds, self._since, self.stopped_at = self.seconds, None, datetime.now(UTC)
