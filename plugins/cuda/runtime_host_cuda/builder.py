"""Turns a Graph into steps."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from runtime_host import spec
from runtime_host.spec import Batch, Graph, Linear, Op, Segment, progress

from .adapting import add_adapters
from .attending import add_attention
from .context import Context, Value, domain, query_type
from .draws import add_sampler
from .fusion import Fuser
from .kernels.rows import reduce
from .matrices import operand_type, split_of
from .products import add_experts, add_gated, add_linears, add_route
from .recurrence import add_convolution, add_gated_delta, add_scan
from .steps import Buffer, cdiv, ceil_power
from .workshop import Workshop

OPS: frozenset[type[Op]] = frozenset(
    {spec.RMSNorm, spec.Rope, spec.Gated, spec.Route, spec.Experts, spec.Adapt}
    | {spec.CausalConv, spec.GatedDelta, spec.Sample}
)
"""Other ops lose nothing by being lowered, since their parts are fused again."""


class Builder(Context):
    def __init__(self, graph: Graph, shop: Workshop, most_rows: int, most_picks: int) -> None:
        super().__init__(graph, shop, most_rows, most_picks)
        self._fuser = Fuser(self)
        self._inputs: dict[str, tuple[Buffer, int]] = {}
        self._pairs = {op: halves for op in graph.ops if (halves := self._halves(op))}
        self._paired = {half for halves in self._pairs.values() for half in halves}
        # A Scan's body is small, and its bar would lie inside the model's.
        for op in progress(graph.ops, "Loading weights") if most_picks else graph.ops:
            self._add(op)
        self._outputs = dict(zip(graph.outputs, self._fuser.plain(*graph.outputs.values()), strict=True))
        self.steps.allocate([self.results, *self._outputs.values(), *(buffer for buffer, _ in self._inputs.values())])

    def inputs(self, rows: int) -> dict[str, Tensor]:
        return {name: buffer.tensor[: rows * width].view(rows, width) for name, (buffer, width) in self._inputs.items()}

    def outputs(self, rows: int, picks: int) -> dict[str, Tensor]:
        shapes = {name: (picks if op.picked else rows, op.width) for name, op in self.graph.outputs.items()}
        return {name: self._outputs[name].tensor[: n * width].view(n, width) for name, (n, width) in shapes.items()}

    def _add(self, op: Op) -> None:
        """Ops that stay within a row are left for the Fuser."""
        plain = self._fuser.plain
        match op:
            case spec.Input():
                self.values[op] = Value(*self._inputs.setdefault(op.name, (self.buffer(op), op.width)))
            case Linear() if self._pending(op):
                others = [x for x in self.readers[op.x] if isinstance(x, Linear) and self._pending(x)]
                add_linears(self, op, others, *plain(op.x, dtype=operand_type(op.weight)))
            case spec.Gated() if halves := self._pairs.get(op):
                (x,) = plain(halves[0].x, dtype=operand_type(halves[0].weight))
                add_gated(self, op, halves, x, self._fuser.gate(op.function))
            case spec.Route():
                add_route(self, op, *plain(op.logits))
            case spec.Experts():
                (x,), (shares,) = plain(op.x, dtype=operand_type(op.gate, op.up)), plain(op.shares)
                add_experts(self, op, x, shares, self._fuser.gate(op.function))
            case spec.Adapt():
                add_adapters(self, op, *plain(op.product, op.x, op.choice))
            case spec.Reduce():
                self._reduce(op, *plain(op.x))
            case spec.Store():
                self._fuser.stores.append(op)
            case spec.Attend():
                add_attention(self, op, *plain(op.queries, dtype=query_type(op.space)))
            case spec.CausalConv():
                add_convolution(self, op, *plain(op.x))
            case spec.GatedDelta():
                add_gated_delta(self, op, plain(op.queries, op.keys, op.values, op.log_decay, op.rate))
            case spec.Scan():
                add_scan(self, op, plain(*op.rows), partial(_call, Builder(op.body, self.shop, self.most["rows"], 0)))
            case spec.Sample():
                add_sampler(self, op, *plain(op.logits))

    def _halves(self, op: Op) -> tuple[Linear, Linear] | None:
        """The two products of a Gated op, if it can be computed as they are written."""
        match op:
            case spec.Gated(gate=Linear() as gate, up=Linear() as up) if gate.x is up.x:
                private = all(self.readers[half] == [op] and not self.is_output(half) for half in (gate, up))
                if private and gate.weight.format == up.weight.format and split_of(gate.weight) >= gate.x.width:
                    return gate, up
        return None

    def _pending(self, op: Linear) -> bool:
        return op not in self.values and op not in self._paired

    def _reduce(self, op: spec.Reduce, x: Buffer) -> None:
        table, width, columns = domain(op), op.width, min(ceil_power(op.size), 1024)
        self.steps.launch(
            reduce, lambda shape: (cdiv(shape[table] * width, 1024 // columns),), self.feed[table], x, self.result(op),
            ADD=op.function == "add", WIDTH=width, SIZE=op.size, RUNS=1024 // columns, COLUMNS=columns,
        )  # fmt: skip


def _call(body: Builder, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Run a Scan's body on rows that are on the GPU already."""
    rows = len(inputs["state"])
    for name, tensor in body.inputs(rows).items():
        tensor.copy_(inputs[name])
    body.steps.run(body.feed.write(Batch([Segment(0, rows, {})])))
    return body.outputs(rows, 0)
