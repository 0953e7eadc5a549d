"""A rule for an object's entries in any order, whose size is linear in their number.

llguidance gives a rule one parameter of 64 bits (docs/parametric.md in its repository). Each bit records that a key has
been written. Required keys get bits first.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .lark import Lark, either

PARAMETER_BITS = 64
COUNTER_BITS = 13
"""With more required keys than bits, this many count the last required keys, which then keep their order.

It can count to more than the 5,000 keys that a schema may have.
"""


class Entry(NamedTuple):
    key: str
    value: str
    """All that follows the key."""
    required: bool = False


def any_order(
    lark: Lark, entries: Sequence[Entry], other: str | None, lead: str, comma: str, close: str, empty: bool = True
) -> str:
    """Entries with `lead` before each and `comma` between them, then `close`.

    `other` is a rule for undeclared entries, which may repeat. Unless `empty`, there is at least one entry.
    """
    required = [entry for entry in entries if entry.required]
    optional = [entry for entry in entries if not entry.required]
    overflows = len(required) > PARAMETER_BITS
    bits = PARAMETER_BITS - COUNTER_BITS * overflows
    tracked, counted = [*required, *optional][:bits], required[bits:]
    untracked = _grouped(lark, optional[max(bits - len(required), 0) :])
    repeatable = [*untracked, *filter(None, [other])]
    free = lark.rule(f"{lead} {either(repeatable)}") if repeatable else ""
    run = lark.rule(f"({comma} {free})*") if free else ""
    first = [close] if empty and not required else []
    if not tracked:
        return lark.rule(either([*first, f"{free} {run} {close}"] if free else [close]))

    # `keyed` writes one tracked entry, and `after` goes on from any entry.
    keyed, after, counter = lark.reserve(), lark.reserve(), f"[{bits}:{PARAMETER_BITS}]"
    branches = [
        f"{entry.key} {entry.value} {run} {after}::set_bit({bit}) %if bit_clear({bit})"
        for bit, entry in enumerate(tracked)
    ]
    branches += [
        f"{entry.key} {entry.value} {run} {after}::incr({counter}) %if eq({counter}, {count})"
        for count, entry in enumerate(counted)
    ]
    lark.define(f"{keyed}::_", "\n | ".join(branches))

    def written(count: int) -> str:
        ones = f"is_ones([0:{min(count, bits)}])" if count else "true"
        return f"and({ones}, eq({counter}, {len(counted)}))" if counted else ones

    more = f"{comma} {lead} {keyed}::_ %if not({written(len(tracked))})"
    lark.define(f"{after}::_", f"{close} %if {written(len(required))}\n | {more}")
    return lark.rule(" | ".join([*first, f"{lead} {keyed}::0", *([f"{free} {run} {after}::0"] if free else [])]))


def _grouped(lark: Lark, entries: Sequence[Entry]) -> list[str]:
    """One branch for all the keys that have the same value, but for those that are more than a terminal."""
    keys = defaultdict(list)
    for entry in entries:
        keys[entry.value, lark.is_terminal(entry.key)].append(entry.key)
    return [f"{lark.rule(either(alike), 'T' if joins else 'r')} {value}" for (value, joins), alike in keys.items()]
