"""What a rule of the kit is made of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from runtime_host.spec import Declined, Obstacle, Refusal

if TYPE_CHECKING:
    from .subject import Subject

Body = Callable[["Subject"], None]


class Breach(AssertionError):
    """The backend did not keep a rule."""


class Inapplicable(Exception):
    """The rule does not bind this backend."""


class Rule(NamedTuple):
    name: str
    body: Body
    needs: tuple[str, ...]
    """Capabilities."""
    reading: str

    @property
    def expectation(self) -> str:
        return self.body.__doc__ or ""


class Topic(list[Rule]):
    """Rules that one part of docs/plugins.md explains. A rule's docstring says what it expects."""

    def __init__(self, name: str, section: str, *needs: str) -> None:
        self._name, self._section, self._needs = name, section, needs

    def rule(self, defined_by: str, *needs: str) -> Callable[[Body], Body]:
        """`defined_by` is the name in `runtime_host.spec` whose docstring lays the rule down."""

        def add(body: Body) -> Body:
            reading = f"docs/plugins.md#{self._section}, and `python -m pydoc runtime_host.spec.{defined_by}`"
            self.append(Rule(f"{self._name}.{body.__name__}", body, (*self._needs, *needs), reading))
            return body

        return add


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Breach(otherwise)


def expect_equal(found: object, wanted: object, what: str) -> None:
    expect(found == wanted, f"{what} is {str(found)[:200]}, not {str(wanted)[:200]}")


@contextmanager
def refused(cause: Refusal | Obstacle, what: str) -> Iterator[None]:
    try:
        yield
    except Declined as error:
        expect_equal(error.cause, cause, f"the refusal of {what}")
    else:
        raise Breach(f"{what} was accepted, not refused with {cause}")
