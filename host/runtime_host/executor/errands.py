"""The base of an Engine that runs only errands, and has no lanes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, TypeVar

from runtime_host.spec import Device, EngineInfo, Memory, Outcome, TickEvents, TickPlan, check_plan, hookimpl

Work = TypeVar("Work")


class ErrandEngine(ABC, Generic[Work]):
    """A subclass has a hook that puts an errand's Work in `errands`. Its `info` gives a reason for "replies"."""

    def __init__(self, device: Device, info: EngineInfo) -> None:
        self.device, self.info = device, info
        self.errands: dict[int, Work] = {}
        self._sequence = 0

    @abstractmethod
    def advance(self, errands: Mapping[int, Work]) -> list[Outcome]:
        """Do one bounded piece of the work, the most urgent first. Returns the errands that this ended."""

    def release(self, errand: int) -> Work:
        """Let go of all that an errand holds, once it has ended or been cancelled."""
        return self.errands.pop(errand)

    @hookimpl
    def describe(self) -> EngineInfo:
        return self.info

    @hookimpl
    def memory(self) -> Memory:
        return Memory(0, 0, self.info.pages)

    @hookimpl
    def tick(self, plan: TickPlan) -> TickEvents:
        check_plan(plan, self._sequence, self.info, {}, {}, errands=self.errands)
        self._sequence = plan.sequence
        for errand in plan.cancels:
            self.release(errand)
        outcomes = self.advance({errand: self.errands[errand] for errand in plan.errands}) if plan.errands else []
        for outcome in outcomes:
            self.release(outcome.errand)
        return TickEvents(plan.sequence, (), outcomes)

    @hookimpl
    def close(self) -> None:
        self.device.close()
