"""Runs Graphs straight on a Device, with no Engine between."""

import numpy as np

from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import PAGE_TOKENS, Batch, Extent, Graph, Input, KVSpace, Segment, Weight

MOST_ROWS = 256


def weight(name, tensor):
    """A torch tensor as a Weight."""
    return Weight.of(name, tensor.detach().numpy())


def evaluate(device, build, *matrices):
    """The result of `build(*inputs)`, an op that keeps no state, on the given matrices."""
    inputs = {str(index): np.asarray(matrix, np.float32) for index, matrix in enumerate(matrices)}
    graph = Graph({"out": build(*(Input(name, matrix.shape[1]) for name, matrix in inputs.items()))})
    rows = len(matrices[0])
    return compile_graph(graph, device, rows, 1)(Batch([Segment(0, rows, {})], inputs=inputs)).outputs["out"]


class Sequences:
    """State for a few sequences, in shuffled pages that start out full of NaN."""

    def __init__(self, device, spaces, count=1, longest=MOST_ROWS):
        self.pages = {}
        self.recurrent = {space.name for space in spaces if not isinstance(space, KVSpace)}
        for space in spaces:
            each = -(-longest // PAGE_TOKENS) if isinstance(space, KVSpace) else 1
            device.allocate(space, count * each)
            for page in range(count * each):
                device.write_page(space, page, b"\xff" * len(device.read_page(space, page)))
            self.pages[space.name] = np.random.default_rng(0).permutation(count * each).reshape(count, each).tolist()

    def segment(self, index, position, rows, **lengths):
        """Rows of sequence `index`. `lengths` are for the spaces that another Graph filled."""
        extents = {
            name: Extent(pages[index] * (rows + 1 if name in self.recurrent else 1), lengths.get(name, position + rows))
            for name, pages in self.pages.items()
        }
        return Segment(position, rows, extents)

    def run(self, program, sequences, chunk=MOST_ROWS, lengths=None):
        """Feed all the sequences together, `chunk` rows of each at a time. Returns the one output, for each of them.

        A sequence is either token ids, or a matrix for the Input "x".
        """
        results = [[] for _ in sequences]
        for start in range(0, max(map(len, sequences)), chunk):
            parts = {i: rows[start : start + chunk] for i, rows in enumerate(sequences) if start < len(rows)}
            segments = [self.segment(i, start, len(parts[i]), **lengths[i] if lengths else {}) for i in parts]
            rows = np.concatenate(list(parts.values()))
            batch = Batch(segments, rows.tolist()) if rows.ndim == 1 else Batch(segments, inputs={"x": rows})
            batch.picks = range(len(rows)) if rows.ndim == 1 else ()
            (output,) = program(batch).outputs.values()
            for i, part in zip(
                parts, np.split(output, np.cumsum([s.rows for s in segments[:-1]], dtype=int)), strict=True
            ):
                results[i].append(part)
        return [np.concatenate(parts) for parts in results]


def model_logits(device, model, tokens, quantize=None):
    """Every row's logits for one sequence."""
    program = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS, quantize)
    return Sequences(device, model.spaces, longest=len(tokens)).run(program, [tokens])[0]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 100, count).tolist()
