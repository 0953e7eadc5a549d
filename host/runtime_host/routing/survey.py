"""Verifies backends anew, on a model's kernels or on specimens of all that they can run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, cast

from runtime_host.spec import Capability, Device, DeviceBackend, Options, Target
from runtime_host.verify.gate import Gate, Unverified
from runtime_host.verify.process import Site
from runtime_host.verify.records import OPAQUE, Check, Record, Status
from runtime_host.verify.specimens import specimens

from .choice import Objection, screen
from .plugins import Listing
from .router import Router, Unfit, opaque_record, open_gate, targets


class Verdict(NamedTuple):
    backend: str
    target: str | None
    status: Status
    reason: str | None = None
    record: Record | None = None
    checks: Mapping[str, Check] = {}
    exact: Capability | None = None
    demoted: bool = False
    """Whether it claims to be exact, and is not."""


def survey(
    listings: Sequence[Listing], name: str | None, options: Options, router: Router | None, every_target: bool
) -> Iterator[Verdict]:
    """Each backend's targets, up to the first that passes, which is the one that would serve."""
    for each in screen(listings, router.artifact if router else None, name):
        if isinstance(each, Objection):
            yield Verdict(each.backend, None, "skipped", each.reason)
        elif not isinstance(each.backend, DeviceBackend):
            yield Verdict(each.name, None, "skipped", OPAQUE, opaque_record(each.name))
        else:
            try:
                for site, target in targets(each, options):
                    yield (verdict := _verify(site, target, router))
                    if verdict.status == "pass" and not every_target:
                        break
            except Unverified as failure:
                yield Verdict(each.name, None, "fail", str(failure))
            except Unfit as obstacle:
                yield Verdict(each.name, None, "skipped", str(obstacle))


def _verify(site: Site, target: Target, router: Router | None) -> Verdict:
    gate: Gate | None = None
    try:
        gate = open_gate(site, target, again=True)
        if router:
            router.run(gate, target)[0].close()
        else:
            with closing(gate):
                gate.verify(specimens(cast(Device, gate)))
    except Unverified as failure:
        return Verdict(
            site.backend, target.name, "fail", str(failure), gate.record if gate else None, gate.checks if gate else {}
        )
    demoted = gate.claims_exact and gate.exact is not True
    return Verdict(site.backend, target.name, "pass", None, gate.record, gate.checks, gate.exact, demoted)
