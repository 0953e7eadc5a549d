"""The host's kernel checks and conformance kit. Without a GPU, the slowest wait for CUDA_EVERY_CHECK=1."""

import os

import pytest

from runtime_host.executor import open_engine
from runtime_host.kit.conformance import RULES, judge
from runtime_host.kit.subject import Subject
from runtime_host.spec import Options
from runtime_host.verify.checks import Checker
from runtime_host.verify.miniature import miniature
from runtime_host.verify.reference import ReferenceDevice
from runtime_host.verify.signatures import check_names
from runtime_host.verify.specimens import specimens
from support.interpreter import INTERPRETING, cuda_device

EVERY = not INTERPRETING or os.environ.get("CUDA_EVERY_CHECK") == "1"
SPECIMENS = specimens(cuda_device())


@pytest.mark.parametrize("number", range(len(SPECIMENS)))
def test_kernels_match_the_oracle_in_any_batch(device, number):
    """The last check of a specimen runs all its kernels together."""
    checker, names = Checker(device, miniature(SPECIMENS[number], 0), 0), check_names(SPECIMENS[number])
    for name in names if EVERY else names[-1:]:
        check = checker.check(name)
        assert check.status == "pass" and check.invariant, (name, check.report)


class Unrouted(Subject):
    """The router would not choose an interpreted Device, and the test above has checked its kernels."""

    def engine(self, backend=None, artifact=None, **settings):
        options = Options(**settings)
        return open_engine(ReferenceDevice() if backend else cuda_device(options), artifact or self.artifact, options)


@pytest.fixture(scope="module")
def subject():
    opened = Unrouted("reference")
    yield opened
    opened.close()


@pytest.mark.parametrize("rule", RULES[1:], ids=lambda rule: rule.name)
def test_conformance(subject, rule):
    if not EVERY and rule.name.startswith(("images.", "plans.", "sampling.seeding")):
        pytest.skip("it tries the executor more than the Device, and is slow when interpreted: set CUDA_EVERY_CHECK=1")
    ruling = judge(subject, rule)
    assert ruling.status == "pass", str(ruling)
