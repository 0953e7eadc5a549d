"""Names for what decides a model's results."""

import hashlib
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from runtime_host.spec import Graph, Op, Weight, source_digest

ARITHMETIC = "lowering", "programs", "sampling", "dictation", "embedder", "sight"


def host_digest() -> str:
    """Of what the host adds to any Device's arithmetic: Graphs and their rewrites, the quantiser and the draw."""
    host = Path(__file__).parents[1]
    patterns = "spec/*.py", "models/**/*.py", *(f"executor/{name}.py" for name in ARITHMETIC)
    return source_digest(host, *patterns, besides=version("gguf"))[:8]


def graph_digest(graph: Graph) -> str:
    """Of every op, setting and weight. It holds wherever the model's files are."""
    numbers = {op: number for number, op in enumerate(graph.ops)}

    @cache
    def weight(value: Weight) -> str:
        return value.identity() if value.identity else spell(value.read())

    def spell(value: object) -> str:
        match value:
            case Op():
                return f"op {numbers[value]}"
            case Weight():
                return weight(value)
            case Graph():
                return graph_digest(value)
            case tuple():
                return repr([*map(spell, value)])
            case np.ndarray():
                return hashlib.sha256(value.tobytes()).hexdigest()
        return repr(value)

    lines = (spell((type(op).__name__, *(getattr(op, field.name) for field in fields(op)))) for op in graph.ops)
    return hashlib.sha256(ascii([*lines]).encode()).hexdigest()
