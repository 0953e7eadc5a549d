"""Holds a backend to every rule that its capabilities bring on it."""

from typing import NamedTuple

from runtime_host.routing import explain
from runtime_host.verify.records import Status

from .embeddings import EMBEDDINGS
from .images import IMAGES
from .kernels import KERNELS
from .plans import PLANS
from .replies import EXACTNESS, GRAMMARS, SAMPLING
from .rules import Breach, Inapplicable, Rule
from .speech import SPEECH
from .state import SEEDS, STATE
from .subject import Subject
from .variants import VARIANTS

RULES = [*KERNELS, *PLANS, *SAMPLING, *EXACTNESS, *SEEDS, *STATE, *GRAMMARS, *VARIANTS, *EMBEDDINGS, *SPEECH, *IMAGES]


class Ruling(NamedTuple):
    rule: Rule
    status: Status
    finding: str = ""
    error: Exception | None = None

    def __str__(self) -> str:
        return f"Expected: {self.rule.expectation}\nFound: {self.finding}\nRead: {self.rule.reading}"


def judge(subject: Subject, rule: Rule) -> Ruling:
    try:
        with subject.trial():
            for need in rule.needs:
                if (verdict := subject.info.capability(need)) is not True:
                    raise Inapplicable(verdict)
            rule.body(subject)
    except Inapplicable as reason:
        return Ruling(rule, "skipped", str(reason))
    except Exception as error:
        return Ruling(rule, "fail", f"{error}." if isinstance(error, Breach) else explain(error), error)
    return Ruling(rule, "pass")
