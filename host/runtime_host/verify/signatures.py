"""Names for the checks that a Graph calls for. Ops with one name need the same kernel, so one check covers them."""

from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
import xxhash

from runtime_host.spec import Embed, Graph, Input, KVSpace, Op, RecurrentSpace, StateSpace, Store, Weight

PLACEMENT = frozenset({"name", "layer", "layers", "context"})
"""Fields that say where an op works, and not how."""
STEP = "Step"


def check_names(graph: Graph) -> list[str]:
    """Each kernel's, and then the whole step's. A Store is checked by the Attend that reads it back."""
    kernels = dict.fromkeys(signature(op) for op in graph.ops if not isinstance(op, Input | Store))
    return [*kernels, f"{STEP}({_digest(kernels)})"]


def signature(value: object) -> str:
    """An op's kind, shapes, formats and constants. It reads the fields, so it serves for ops yet to be written."""
    kind: Any = type(value)
    operands = (f"{name}={_operand(value, getattr(value, name))}" for name in _fields(kind))
    return f"{kind.__name__}({', '.join(operands)})"


def space_of(op: Op) -> StateSpace | None:
    return vars(op).get("space")


def spaces_of(graph: Graph) -> list[StateSpace]:
    return list(dict.fromkeys(filter(None, map(space_of, graph.ops))))


@cache
def _fields(kind: type) -> list[str]:
    return [
        field.name for field in fields(kind) if field.init and field.name not in PLACEMENT and field.name != "after"
    ]


def _operand(owner: object, value: object) -> str:
    match value:
        case Op():
            return str(value.width)
        case Weight():
            return f"{value.format}{list(value.shape[1:] if isinstance(owner, Embed) else value.shape)}"
        case KVSpace() | RecurrentSpace():
            return signature(value)
        case Graph():
            return _digest(map(signature, value.ops))
        case np.ndarray():
            return str(len(value))
        case tuple():
            items = ["number" if isinstance(item, float | int) else _operand(owner, item) for item in value]
            # An op over a set of weights needs the same kernel however many of each shape there are.
            return f"({', '.join(items if any(isinstance(item, Op) for item in value) else sorted(set(items)))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _digest(names: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(names).encode())
