"""The grammar of a whole reply: a thought, then text, calls or a constrained answer."""

from functools import lru_cache

from ..checked import RequestError
from ..constraints import Constraint, StructuralTags
from ..schemas import constraint_rule, json_rule, literal
from .call_rules import CallRules
from .catalogue import Thinking, loosely
from .harmony import messages_rule
from .lark import ANY, Lark, either, without
from .layout import Layout


@lru_cache(maxsize=32)
def reply_grammar(layout: Layout) -> str:
    """It is cached because an agent sends the same tools with every turn."""
    lark = Lark(layout.markers)
    if layout.channels:
        answer = _constrained(lark, layout.constraint) if layout.constraint else lark.terminal(ANY)
        return lark.source(messages_rule(lark, layout, answer))
    calls = CallRules(lark, layout, layout.calls) if layout.calls and layout.tools else None
    answer = lark.rule(_answer(lark, layout, calls))
    if not (thinking := layout.thinking):
        return lark.source(answer)
    # The parser drops any line breaks after a thought, but a constrained answer may begin with its own.
    after = f"{lark.text(thinking.gap)} {answer}" if layout.constraint else f"{answer} {_trailer(lark, thinking)}"
    thought = calls.thought(thinking.close, after) if calls else f"{lark.through(thinking.close)} {after}"
    if layout.in_thought:
        return lark.source(thought)
    return lark.source(either([f"{lark.loosely(' ' + thinking.open)} {thought}", answer]))


def answer_grammar(constraint: Constraint) -> str:
    """The answer alone, as one schema or regular expression."""
    return f"start: {constraint_rule(constraint)}"


def _answer(lark: Lark, layout: Layout, calls: CallRules | None) -> str:
    if calls and layout.must_call:
        return calls.leading()
    text = _free_text(layout, calls)
    answer = _constrained(lark, layout.constraint) if layout.constraint else lark.terminal(text)
    if not calls:
        return answer
    return either([answer, calls.leading() if layout.calls_only_lead else calls.after(text)])


def _trailer(lark: Lark, thinking: Thinking) -> str:
    """The markers that may end an answer, where they are tokens. Otherwise they are a part of its free text."""
    tokens = [lark.text(marker) for marker in thinking.after_answer if lark.markers.mark(marker) != marker]
    return f"{either(tokens)}{{0,3}}" if tokens else ""


def _free_text(layout: Layout, rules: CallRules | None) -> str:
    """A terminal for text that the parser will not take for a thought or a call, where no token sets those apart."""
    calls, mark = layout.calls, layout.markers.mark
    openings = [layout.thinking.open] if layout.thinking else []
    if calls and calls.bare:
        openings.append(calls.marker)
    banned = [f"/{loosely(opening)}/" for opening in openings if mark(opening) == opening]
    if rules and calls and calls.bare and (head := rules.any_head()):
        banned.append(head)
    if calls and not layout.tools and mark(calls.marker) == calls.marker:
        banned.append(f"{ANY} {literal(calls.marker)}")
    return without(either(banned)) if banned else ANY


def _constrained(lark: Lark, constraint: Constraint) -> str:
    return (
        _tagged(lark, constraint) if isinstance(constraint, StructuralTags) else lark.rule(constraint_rule(constraint))
    )


def _tagged(lark: Lark, tags: StructuralTags) -> str:
    options = []
    for structure in tags.structures:
        lengths = [len(trigger) for trigger in tags.triggers if structure.begin.startswith(trigger)]
        if not lengths:
            raise RequestError(f"No trigger starts the structure {structure.begin[:200]!r}.", tags.param)
        content = lark.rule(json_rule(structure.json_schema, True, tags.param))
        options.append(f"{lark.through(structure.begin, trigger=min(lengths))} {content} {lark.text(structure.end)}")
    for trigger in tags.triggers:
        if not any(structure.begin.startswith(trigger) for structure in tags.structures):
            raise RequestError(f"The trigger {trigger[:200]!r} starts no structure.", tags.param)
    return f"{either(options)}* {lark.terminal(ANY)}"
