"""The grammar of a whole reply: a thought, then text, calls or a constrained answer."""

import regex

from ..checked import RequestError
from ..constraints import Constraint, StructuralTags
from ..schemas import constraint_rule, json_rule, literal
from .argument_rules import argument_rule
from .catalogue import Calls, loosely
from .lark import ANY, Lark, either, without
from .layout import Layout

JSON_WORD = regex.compile(r'"[^"]*"|.', regex.DOTALL)


def reply_grammar(layout: Layout) -> str:
    lark = Lark(layout.markers)
    thought = ""
    if thinking := layout.thinking:
        thought = f"{lark.through(thinking.close)} {lark.text(thinking.gap)}"
        if not layout.in_thought:
            thought = f"({lark.text(thinking.open)} {thought})?"
    return lark.source(f"{thought} {_answer(lark, layout)}")


def answer_grammar(constraint: Constraint) -> str:
    """The answer alone, as one schema or regular expression."""
    return f"start: {constraint_rule(constraint)}"


def _answer(lark: Lark, layout: Layout) -> str:
    calls, text = layout.calls, _free_text(layout)
    answer = _constrained(lark, layout.constraint) if layout.constraint else lark.terminal(text)
    if not calls or not layout.tools:
        return answer
    listed = _calls(lark, layout, calls)
    marker = lark.text(calls.marker)
    if layout.must_call or layout.calls_only_lead:
        opening = f"({marker})?" if calls.bare else marker
    else:
        opening = lark.through(calls.marker, text)
    return f"{opening} {listed}" if layout.must_call else either([answer, f"{opening} {listed}"])


def _free_text(layout: Layout) -> str:
    """A terminal for text that the parser will not take for a thought or a call, where no token sets those apart."""
    calls, mark = layout.calls, layout.markers.mark
    openings = [layout.thinking.open] if layout.thinking else []
    if calls and calls.bare:
        openings += [calls.marker, *(calls.head(tool.name) for tool in layout.tools)]
    banned = [f"/{loosely(opening)}/" for opening in openings if mark(opening) == opening]
    if calls and not layout.tools and mark(calls.marker) == calls.marker:
        banned.append(f"{ANY} {literal(calls.marker)}")
    return without(either(banned)) if banned else ANY


def _calls(lark: Lark, layout: Layout, calls: Calls) -> str:
    def head(name: str) -> str:
        # The lexer never goes back, so beside a JSON answer a bare call must be cut into the same lexemes.
        words = JSON_WORD.findall(calls.head(name)) if calls.bare and layout.constraint else [calls.head(name)]
        return " ".join(map(lark.text, words))

    call = lark.rule(either(f"{head(tool.name)} {argument_rule(lark, calls, tool)}" for tool in layout.tools))
    more = f"({lark.text(calls.between)} {call})*" if layout.many_calls else ""
    return f"{lark.text(calls.start)} {call} {more} {lark.text(calls.end)}"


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
