"""Moves `Pick` ahead of layers that write no state, which a model has if its last layers read earlier ones' keys.

Those layers then run only for the rows whose logits are wanted, so a prompt skips nearly all of their work.
"""

from dataclasses import fields
from functools import cache
from typing import Any

from runtime_host.spec import Attend, Graph, Op, Pick, Store


class PickedAttend(Attend):
    """Attention for the picked rows alone, which the core does not have."""

    def measure(self) -> int:
        return self.queries.width


def pick_early(graph: Graph) -> Graph:
    late = _only_for_picks(graph)
    if not any(isinstance(op, Attend) for op in late):
        return graph
    new: dict[Op, Op] = {}

    @cache
    def picked(op: Op) -> Op:
        return new[op] if op.picked or op in late else Pick(new[op])

    def operand(value: Any, wanted: bool) -> Any:
        if isinstance(value, tuple):
            return tuple(operand(item, wanted) for item in value)
        return value if not isinstance(value, Op) else picked(value) if wanted else new[value]

    for op in graph.ops:
        operands = {field.name: vars(op)[field.name] for field in fields(op) if field.init}
        if isinstance(op, Pick):
            new[op] = picked(op.x)
        elif isinstance(op, Attend) and op in late:
            operands.update(queries=picked(op.queries), after=None)
            new[op] = PickedAttend(**operands)
        else:
            new[op] = type(op)(**{name: operand(value, op in late) for name, value in operands.items()})
    # A PickedAttend cannot name the Store that it follows, so all of those go first.
    effects = [op for op in graph.ops if isinstance(op, Store)] + list(graph.effects)
    return Graph({name: new[op] for name, op in graph.outputs.items()}, tuple(new[op] for op in effects))


def _only_for_picks(graph: Graph) -> set[Op]:
    """The ops that run on all rows, though only the picked ones are used. A Store's first reader stays with it."""
    first_readers = {op.after: op for op in reversed(graph.ops) if isinstance(op, Attend)}
    whole, late = {*graph.outputs.values(), *graph.effects, *first_readers.values()}, set()
    for op in reversed(graph.ops):
        if op.picked:
            continue
        if op in whole or not op.sources or (hasattr(op, "space") and not isinstance(op, Attend)):
            whole.update(op.sources)
        else:
            late.add(op)
    return late
