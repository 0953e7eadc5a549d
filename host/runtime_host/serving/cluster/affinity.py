"""Which replica gets a prompt: the one that holds its conversation, or else the least busy."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

BLOCK = 16
"""Prompts are compared in blocks of this many tokens."""
COMMON = 3
"""A prefix from which this many prompts have branched, such as a system prompt, is worth a copy on every replica."""
SLACK, TOKENS_PER_JOB = 4, 256
"""A conversation leaves a replica with twice the jobs of another, plus SLACK, plus one for so many of its tokens."""

_turns = count(1)


@dataclass(eq=False)
class Holdings:
    """What one replica probably has in its cache. A wrong guess costs time, and never changes a reply."""

    tokens: int
    lanes: int
    turn: int = 0
    """When it last got a new conversation."""
    branches: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """For each prefix's hash, the oldest first: how many prompts have left what was known at that point."""

    def depth(self, prefixes: Sequence[int]) -> int:
        return next((at for at, prefix in enumerate(prefixes) if prefix not in self.branches), len(prefixes))

    def keep(self, prefixes: Sequence[int]) -> None:
        for prefix in reversed(prefixes):  # So that a prompt's end is forgotten before its start.
            self.branches[prefix] = self.branches.pop(prefix, 0)
        while len(self.branches) * BLOCK > self.tokens:
            self.branches.popitem(last=False)


def place(loads: Mapping[Holdings, int], namespace: str, prompt: Sequence[int]) -> Holdings:
    """Choose among replicas that have so many open jobs, and note that the chosen one now holds the prompt."""
    prefix = hash(namespace)
    prefixes = [prefix := hash((prefix, *prompt[at : at + BLOCK])) for at in range(0, len(prompt), BLOCK)]
    depths = {each: each.depth(prefixes) for each in loads}
    deepest = max(depths.values())
    holders = [each for each in loads if depths[each] == deepest]
    for holder in holders if deepest else ():
        holder.branches[prefixes[deepest - 1]] += 1
    chosen, idlest = (min(among, key=lambda each: (loads[each], each.turn)) for among in (holders, loads))
    common = next(
        (at for at in range(deepest, 0, -1) if any(each.branches.get(prefixes[at - 1], 0) >= COMMON for each in loads)),
        0,
    )
    own = (deepest - common) * BLOCK
    if not own or loads[chosen] > 2 * loads[idlest] + min(SLACK, chosen.lanes - 1) + own // TOKENS_PER_JOB:
        chosen, idlest.turn = idlest, next(_turns)
    chosen.keep(prefixes)
    return chosen
