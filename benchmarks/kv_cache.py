"""The speed of each `--kv-cache` type on cpu_amx: in a model, or in attention alone over random rows.

python benchmarks/kv_cache.py HuggingFaceTB/SmolLM2-135M-Instruct [TYPE...]
python benchmarks/kv_cache.py LAYERS,KV_HEADS,GROUP,HEAD_SIZE [TYPE...]

Decode runs at the end of a long context, whose pages are copies of the prompt's. Each figure is the best of its rounds.
"""

import sys
import time
from contextlib import closing
from typing import get_args

import numpy as np

from runtime_host.executor.lowering import compile_graph, with_spaces
from runtime_host.models import load_model
from runtime_host.routing import resolve
from runtime_host.spec import PAGE_TOKENS, Attend, Batch, Extent, Graph, Input, KVFormat, KVSpace, Segment, Store
from runtime_host_cpu_amx.device import CpuDevice

PROMPT, CONTEXT, CHUNK, PREFILLS, STEPS = 2048, 8192, 256, 2, 40


def subject(name: str, format: str) -> tuple[Graph, list[KVSpace]]:
    if "," not in name:
        model = with_spaces(load_model(resolve(name).path, CONTEXT), format=format)
        return model.decoder, list(model.spaces)
    layers, heads, group, size = map(int, name.split(","))
    space = KVSpace("kv", layers, heads, size, format)
    keys, values, queries = (Input(x, heads * size * n) for x, n in (("keys", 1), ("values", 1), ("queries", group)))
    mixed = (Attend(queries, space, n, size**-0.5, Store(keys, values, space, n)) for n in range(layers))
    return Graph({}, tuple(mixed)), [space]


def measure(name: str, format: str) -> str:
    (graph, spaces), rng, pages = subject(name, format), np.random.default_rng(0), range(CONTEXT // PAGE_TOKENS)
    inputs = {x.name: rng.standard_normal((CHUNK, x.width), np.float32) for x in graph.ops if isinstance(x, Input)}
    with closing(CpuDevice()) as device:
        program = compile_graph(graph, device, CHUNK, 1)

        def seconds(position: int, rows: int) -> float:
            segment = Segment(position, rows, {space.name: Extent(pages, position + rows) for space in spaces})
            tokens, given = rng.integers(1000, size=rows).tolist(), {x: y[:rows] for x, y in inputs.items()}
            began = time.perf_counter()
            program(Batch([segment], tokens, [rows - 1], inputs=given))
            return time.perf_counter() - began

        for space in spaces:
            device.allocate(space, len(pages))
        prefill = sum(min(seconds(at, CHUNK) for _ in range(PREFILLS)) for at in range(0, PROMPT, CHUNK))
        for space in spaces:
            for page in pages:
                device.write_page(space, page, device.read_page(space, page % (PROMPT // PAGE_TOKENS)))
        decode = min(seconds(CONTEXT - 1, 1) for _ in range(STEPS))
        size = sum(map(device.page_bytes, spaces)) / PAGE_TOKENS
    return (
        f"{format:<14}{size:>9,.0f} bytes a token; tok/s: prefill{PROMPT / prefill:>7,.0f}, decode{1 / decode:>6,.0f}"
    )


if __name__ == "__main__":
    for format in sys.argv[2:] or get_args(KVFormat):
        print(measure(sys.argv[1], format), flush=True)
