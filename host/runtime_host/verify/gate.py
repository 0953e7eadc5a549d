"""The gate that every Graph passes on its way to a Device."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from runtime_host.spec import Capability, Device, Graph, LoadError, Program, Target, progress

from .process import Ended, Site, run_checks
from .records import Check, Record
from .signatures import check_names

NOT_RUN = Check(status="skipped", report="it was not run, as another check had failed")


class Unverified(LoadError):
    """A Device failed a check, and must not serve."""


class Gate:
    """A Device that compiles only what it has been shown to get right, and is exact only as far as it has been shown.

    It sees the very Graphs that will run, drafts' included, so there is no list of kernels to keep.
    """

    def __init__(self, device: Device, site: Site, target: Target, again: bool = False) -> None:
        """With `again`, stored results count for nothing, and a failure does not stop the other checks."""
        self._device, self._site, self._again = device, site, again
        self.record = Record.of(site.backend, target, device.arithmetic_id)
        self.claims_exact = device.exact is True
        self.checks: dict[str, Check] = {}
        """Those that the Graphs so far have called for."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    @property
    def exact(self) -> Capability:
        if not self.claims_exact:
            return self._device.exact
        name = next((name for name, check in self.checks.items() if check.invariant is False), None)
        return name is None or f"On this device, the bits that {name} gives depend on the batch."

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> Program:
        self.verify([graph])
        return self._device.compile(graph, most_rows, most_picks)

    def verify(self, graphs: Sequence[Graph]) -> None:
        """Run the checks that have no record. Raises Unverified."""
        known = self.checks if self._again else self.record.checks | self.checks
        needed, work = dict[str, Check](), []
        for graph in graphs:
            names = [name for name in check_names(graph) if name not in needed]
            needed |= {name: known.get(name, NOT_RUN) for name in names}
            if missing := [name for name in names if name not in known]:
                work.append((graph, missing))
        if work and (self._again or not _failure(needed)):
            needed |= self._run(work)
        self.checks |= needed
        if failure := _failure(needed):
            raise Unverified(failure)

    def _run(self, work: Sequence[tuple[Graph, Sequence[str]]]) -> Mapping[str, Check]:
        found, fleeting = dict[str, Check](), dict[str, Check]()
        with closing(run_checks(self._site, work)) as answers:
            for name in progress([name for _, names in work for name in names], "Verifying kernels"):
                try:
                    found[name] = next(answers)
                except Ended as ended:
                    (found if ended.lasting else fleeting)[name] = Check(status="fail", report=str(ended))
                    break
                if found[name].status == "fail" and not self._again:
                    break
        self.record.add(found)
        return found | fleeting


def _failure(checks: Mapping[str, Check]) -> str | None:
    return next((f"{name} failed: {check.report}." for name, check in checks.items() if check.status == "fail"), None)
