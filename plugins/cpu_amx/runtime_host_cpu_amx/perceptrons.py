"""Finds perceptrons: a product, perhaps a bias, a nonlinearity and a product, whose parts have no other use."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from runtime_host.spec import Activation, Graph, Linear, Map, Op, Weight


class Perceptron(NamedTuple):
    bias: Weight | float
    function: str
    between: tuple[Op, ...]
    second: Linear


def perceptrons(graph: Graph, readers: Mapping[Op, int]) -> dict[Op, Perceptron]:
    """By their first products. Each one's ops are consecutive in `graph.ops`."""
    found: dict[Op, Perceptron] = {}
    products = Counter(op.x for op in graph.ops if isinstance(op, Linear))
    for second in graph.ops:
        match second:
            case Linear(x=Activation(x=Map(function="add", operands=(Linear() as first, Weight() as bias))) as active):
                perceptron = Perceptron(bias, active.function, (active.x, active), second)
            case Linear(x=Activation(x=Linear() as first) as active):
                perceptron = Perceptron(0.0, active.function, (active,), second)
            case _:
                continue
        alone = products[first.x] == 1 and all(readers[op] == 1 for op in (first, *perceptron.between))
        # In a chain of them, one would write its encoded rows over those that it reads.
        if alone and not any(each.second is first for each in found.values()):
            found[first] = perceptron
    return found
