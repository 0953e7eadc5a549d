"""The programs of one model: plain, or varied by adapters and steering; drawing tokens, or answering a probe.

A step in which no lane has an adapter or steering runs the plain Graph, so loading them costs other requests nothing.
"""

import gc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from runtime_host.models import Model
from runtime_host.models.lora import Lora, down_projection, read_lora, sites
from runtime_host.spec import (
    Adapt,
    Adapter,
    Batch,
    Device,
    Drawn,
    Embed,
    Floats,
    Generation,
    Graph,
    Input,
    Linear,
    LoadError,
    Map,
    Op,
    Pick,
    Probe,
    Program,
    Reduce,
    Sample,
    Take,
    repeat,
)

from .lowering import compile_graph, rewrite

Neuron = tuple[int, int]
Seen = Sequence[tuple[int, Floats]]
"""The rows of a batch that belong to images, each with what takes its embedding's place."""


class _Variants:
    """A set of adapters and steered neurons: how the Graph takes them in, and the Inputs that choose for each row."""

    def __init__(self, loras: Mapping[int, Lora], neurons: Collection[Neuron]) -> None:
        self.loras, self.neurons = loras, {neuron: column for column, neuron in enumerate(sorted(neurons), 1)}
        names = sorted({site for lora in loras.values() for site in lora.pairs})
        self._users = {site: tuple(handle for handle in loras if site in loras[handle].pairs) for site in names}
        self._groups = list(dict.fromkeys(self._users.values()))
        """The sets of adapters that share a site. Each has a column of choices."""
        self._choices = {
            handle: [group.index(handle) if handle in group else -1 for group in self._groups]
            for handle in (None, *loras)
        }
        self.programs: dict[str, Program] = {}

    def vary(self, sampler: Graph, outputs: Mapping[str, Op]) -> Graph:
        """`outputs` are ops of `sampler`, to be carried along."""
        given = {"adapters": Input("adapters", len(self._groups)), "deltas": Input("deltas", len(self.neurons) + 1)}
        inputs = {(name, picked): Pick(op) if picked else op for name, op in given.items() for picked in (False, True)}
        names = {(op.weight, op.picked): name for name, op in sites(sampler).items()}
        choices: dict[tuple[int, bool], Op] = {}

        def change(op: Op) -> Op:
            if not isinstance(op, Linear):
                return op
            name, x = names.get((op.weight, op.picked), ""), _unshuffled(op.x)
            columns = np.zeros(x.width, np.int32)
            for (layer, neuron), column in self.neurons.items():
                if name == down_projection(layer):
                    columns[neuron] = column
            if columns.any():
                old, x = x, x + Take((inputs["deltas", op.picked],), columns)
                op = Linear(x if op.x is old or not isinstance(op.x, Take) else replace(op.x, parts=(x,)), op.weight)
            if not (users := self._users.get(name)):
                return op
            group = self._groups.index(users)
            choice = Take((inputs["adapters", op.picked],), np.array([group], np.int32))
            downs, ups, scales = zip(*(self.loras[handle].pairs[name] for handle in users), strict=True)
            return Adapt(op, x, choices.setdefault((group, op.picked), choice), downs, ups, scales)

        return rewrite(Graph(outputs, sampler.effects), change)

    def inputs(self, batch: Batch, generations: Sequence[Generation]) -> dict[str, Floats]:
        counts = [segment.rows for segment in batch.segments]
        adapters = np.array([self._choices[each.adapter] for each in generations], np.float32).repeat(counts, axis=0)
        deltas, row = np.zeros((len(batch.tokens), len(self.neurons) + 1), np.float32), 0
        for (position, rows, _), generation in zip(batch.segments, generations, strict=True):
            if steering := generation.steering:
                ends = steering.start, position + rows if steering.end is None else steering.end
                first, last = (row + min(max(at - position, 0), rows) for at in ends)
                for layer, neuron, delta in steering.deltas:
                    deltas[first:last, self.neurons[layer, neuron]] = delta
            row += rows
        return {"adapters": adapters, "deltas": deltas}


class Programs:
    def __init__(self, device: Device, model: Model, sampler: Graph, hidden: Sequence[Op], most_rows: int) -> None:
        """`sampler` and `hidden` are the model's, lowered, so that every program shares their weights."""
        self._device, self._model, self._most_rows = device, model, most_rows
        if model.vision:
            blended = rewrite(Graph({str(at): op for at, op in enumerate(hidden)}, sampler.effects), _blend)
            sampler, hidden = Graph({}, blended.effects), list(blended.outputs.values())
        self._sampler, self._hidden = sampler, hidden
        self._plain = self._varied = _Variants({}, ())
        self._handles = count(1)
        self._exact = False
        self._program(self._plain, "")
        self._exact = device.exact is True
        """Verifying a later program's kernels may show otherwise."""

    def problem(self, generation: Generation) -> str | None:
        """What a Generation needs that it lacks."""
        steering, probe = generation.steering, generation.probe
        if generation.adapter is not None and generation.adapter not in self._varied.loras:
            return "an adapter that is loaded"
        if steering and not all((layer, neuron) in self._varied.neurons for layer, neuron, _ in steering.deltas):
            return "neurons that are registered for steering"
        if probe:
            width = self._model.vocabulary if probe.of == "logits" else len(self._hidden) - 1
            if not (generation.max_tokens == 1 and all(0 <= at < width for at in probe.columns)):
                return f"a max_tokens of 1 and columns below {width}, for its probe"
        return None

    def prepare(self, generations: Sequence[Generation]) -> Program:
        """The program for some lanes with the same kind of probe. The first use of one compiles it."""
        probe = generations[0].probe
        return self._program(self._variants(generations), probe.of if probe else "")

    def completed(self, batch: Batch, generations: Sequence[Generation], seen: Seen = ()) -> Batch:
        """With the Inputs that choose each row's adapter and steering, and that hold the rows of images."""
        if (variants := self._variants(generations)) is not self._plain:
            batch.inputs = variants.inputs(batch, generations)
        if self._model.vision:
            images, text = (np.zeros((len(batch.tokens), width), np.float32) for width in (self._hidden[0].width, 1))
            text += 1
            for row, encoding in seen:
                images[row], text[row] = encoding, 0
            batch.inputs = {**batch.inputs, "images": images, "text": text}
        return batch

    def run(
        self, program: Program, batch: Batch, generations: Sequence[Generation], ends: Sequence[int], seen: Seen
    ) -> Sequence[Drawn]:
        """`ends` are where each lane's draws end."""
        batch = self.completed(batch, generations, seen)
        if not generations[0].probe:
            return program(batch).drawn
        (rows,) = program(replace(batch, draws=())).outputs.values()
        parts = zip(generations, np.split(rows, ends[:-1]), strict=True)
        return [_answer(each.probe, row) for each, part in parts for row in part if each.probe]

    def load(self, folders: Sequence[Path]) -> list[Adapter]:
        loras = {next(self._handles): _read(folder, self._model.decoder) for folder in folders}
        self._adopt(_Variants({**self._varied.loras, **loras}, self._varied.neurons))
        return [Adapter(handle, lora.digest) for handle, lora in loras.items()]

    def unload(self, handle: int) -> None:
        if handle in self._varied.loras:
            kept = {other: lora for other, lora in self._varied.loras.items() if other != handle}
            self._adopt(_Variants(kept, self._varied.neurons))

    def steer(self, neurons: Collection[Neuron]) -> None:
        known = sites(self._sampler)
        for layer, neuron in neurons:
            if down_projection(layer) not in known or not 0 <= neuron < known[down_projection(layer)].x.width:
                raise LoadError(f"The model has no neuron {neuron} in a dense layer {layer}.")
        self._adopt(_Variants(self._varied.loras, {*self._varied.neurons, *neurons}))

    def _adopt(self, variants: _Variants) -> None:
        """Only once it has compiled."""
        if variants.loras or variants.neurons:
            self._program(variants, "")
        self._varied = variants
        gc.collect()  # Compiling leaves cycles, which hold a copy of every adapter.

    def _variants(self, generations: Sequence[Generation]) -> _Variants:
        return self._varied if any(each.adapter or each.steering for each in generations) else self._plain

    def _program(self, variants: _Variants, probe: str) -> Program:
        if probe not in variants.programs:
            graph = Graph({str(layer): op for layer, op in enumerate(self._hidden[1:])}, self._sampler.effects)
            if variants is not self._plain:
                graph = variants.vary(self._sampler, graph.outputs)
            graph = _probed(graph, probe) if probe else Graph({}, graph.effects)
            program = compile_graph(graph, self._device, self._most_rows, self._most_rows)
            if self._exact and (reason := self._device.exact) is not True:
                raise LoadError(f"Replies would no longer be exact. {reason}")
            variants.programs[probe] = program
        return variants.programs[probe]


def _blend(op: Op) -> Op:
    if isinstance(op, Embed) and op.by == "token":
        return op * repeat(Input("text", 1), op.width) + Input("images", op.width)
    return op


def _probed(graph: Graph, probe: str) -> Graph:
    if probe == "logits":
        return Graph({probe: next(op.logits for op in graph.effects if isinstance(op, Sample))})
    squares = [Reduce("add", x * x, x.width) for x in graph.outputs.values()]
    joined = Take(tuple(x if x.picked else Pick(x) for x in squares), np.arange(len(squares), dtype=np.int32))
    return Graph({probe: Map("sqrt", (joined,))})


def _answer(probe: Probe, row: Floats) -> Drawn:
    columns = probe.columns or range(len(row))
    values = row[list(columns)]
    largest = columns[values.argmax()] if np.isfinite(values).all() else -1
    return Drawn(largest, float(values.max()), tuple(zip(columns, values.tolist(), strict=True)))


def _read(folder: Path, base: Graph) -> Lora:
    try:
        return read_lora(folder, base)
    except Exception as error:  # Whatever is in its files, the model must go on serving.
        raise LoadError(f"The adapter in {folder} cannot be used: {error}") from error


def _unshuffled(x: Op) -> Op:
    """A product's inputs in their published order, where a file stores its columns in another."""
    if isinstance(x, Take) and len(x.parts) == 1 and np.array_equal(np.sort(x.columns), np.arange(x.parts[0].width)):
        return x.parts[0]
    return x
