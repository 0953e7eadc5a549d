"""Rules for Devices."""

from runtime_host.routing.survey import survey
from runtime_host.spec import DeviceBackend, Options

from .rules import Inapplicable, Topic, expect
from .subject import Subject

KERNELS = Topic("kernels", "graphs-and-ops")


@KERNELS.rule("Device")
def ops(subject: Subject) -> None:
    """Every op, in every format that the Device takes, matches the reference; and if it is exact, in any batch."""
    if not isinstance(subject.listing.backend, DeviceBackend):
        raise Inapplicable("It is an Engine of its own.")
    verdict = next(survey(subject.listings, subject.listing.name, Options(), None, every_target=False))
    expect(verdict.status == "pass", str(verdict.reason).removesuffix("."))
    expect(not verdict.demoted, f"it claims to be exact. {verdict.exact}".removesuffix("."))


@KERNELS.rule("Graph")
def model(subject: Subject) -> None:
    """A whole model gives the reference backend's reply, up to rounding."""
    if not subject.own_model:
        raise Inapplicable("Only the kit's own model is small enough for the reference.")
    driver, request = subject.open(), (subject.prompt(), subject.greedy())
    driver.expect_same(driver.reply(*request), subject.open("reference").reply(*request), "the reply", exactly=False)
