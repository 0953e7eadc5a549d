"""The kit as tests, one for each rule:

@pytest.mark.conformance("mine")  # Or ("mine", model=PATH), if it cannot read the kit's own model.
def test_conformance(conformance):
    conformance()
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "conformance(backend, model=None): hold a runtime-host backend to its contract")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance_rule" in metafunc.fixturenames:
        from .conformance import RULES

        metafunc.parametrize("conformance_rule", RULES, ids=[rule.name for rule in RULES])


@pytest.fixture(scope="session")
def conformance_subject() -> Iterator[Callable[..., Any]]:
    from .subject import Subject

    with ExitStack() as stack:
        yield cache(lambda backend, model=None: stack.enter_context(closing(Subject(backend, model and str(model)))))


@pytest.fixture
def conformance(request: pytest.FixtureRequest, conformance_subject: Any, conformance_rule: Any) -> Callable[[], None]:
    """Call it to hold the backend that the test's `conformance` mark names to one rule."""
    from .conformance import judge

    if not (mark := request.node.get_closest_marker("conformance")):
        raise pytest.UsageError('Name the backend with @pytest.mark.conformance("NAME").')

    def run() -> None:
        ruling = judge(conformance_subject(*mark.args, **mark.kwargs), conformance_rule)
        if ruling.status == "skipped":
            pytest.skip(ruling.finding)
        if ruling.status == "fail":
            raise AssertionError(str(ruling)) from ruling.error

    return run
