"""Loads a model onto a Device, and sizes its page pool."""

import hashlib
from functools import partial
from importlib.metadata import version
from pathlib import Path

from runtime_host.models import load_model
from runtime_host.spec import PAGE_TOKENS, Artifact, Device, Engine, EngineInfo, Linear, LoadError, Options

from .engine import Executor
from .lowering import compile_graph, lower, with_spaces
from .pages import pages_for
from .strategies import load_strategy

LANES = 32
TICK_ROWS = 256
"""Enough rows to keep a CPU's products at full speed, and few enough that a new request waits little."""
POOL_SHARE = 0.4
"""Of the memory that is free once the weights are loaded. A draft model may need as much again."""


def open_engine(device: Device, artifact: Artifact, options: Options) -> Engine:
    """Run a model on a Device, with batching, the prefix cache and sampling. The Engine then owns the Device."""
    try:
        return _open(device, artifact, options)
    except BaseException:
        device.close()
        raise


def _open(device: Device, artifact: Artifact, options: Options) -> Engine:
    model = load_model(artifact.path, options.context)
    if options.kv_cache:
        model = with_spaces(model, format=options.kv_cache)
    lanes = options.max_lanes or LANES
    rows = max(TICK_ROWS, 2 * lanes)
    graph = lower(model.sampler, device, options.quantize)
    program = compile_graph(graph, device, rows, rows)
    page_bytes = sum(device.page_bytes(space) for space in model.spaces)
    pages = _pool_size(options, lanes * pages_for(model.context), device.free_bytes() // page_bytes)
    for space in model.spaces:
        device.allocate(space, pages)
    precision = options.quantize or model.precision
    features = ("seeds", "strategies", "grammars", "logprobs", "prompt_logprobs", "logit_bias", "penalties")
    info = EngineInfo(
        arithmetic_id=f"{device.arithmetic_id}/{_host_digest()}/{precision}/kv-{options.kv_cache or model.precision}",
        capabilities={"exact": device.exact, **dict.fromkeys(features, True)},
        vocabulary=model.vocabulary,
        context=min(model.context, pages * PAGE_TOKENS),
        max_lanes=lanes,
        tick_rows=rows,
        page_tokens=PAGE_TOKENS,
        pages=pages,
        page_bytes=page_bytes,
        step_bytes=sum(op.weight.size for op in graph.ops if isinstance(op, Linear)),
        precision=precision,
        spaces=model.spaces,
    )
    return Executor(device, program, info, partial(load_strategy, device, model, info))


def _host_digest() -> str:
    """Of what the host adds to any Device's arithmetic: Graphs, lowerings, rope tables, the quantiser and the draw."""
    host = Path(__file__).parents[1]
    patterns = "spec/*.py", "models/*.py", "executor/lowering.py", "executor/sampling.py"
    sources = (source.read_bytes() for pattern in patterns for source in sorted(host.glob(pattern)))
    return hashlib.sha256(b"".join([version("gguf").encode(), *sources])).hexdigest()[:8]


def _pool_size(options: Options, useful: int, fitting: int) -> int:
    """In pages. A context that the user asked for is never shortened; the model's own may be."""
    least = pages_for(options.context or 1)
    pages = pages_for(options.kv_tokens) if options.kv_tokens else max(least, min(useful, int(fitting * POOL_SHARE)))
    if pages < least:
        raise LoadError(f"--kv-tokens {options.kv_tokens} cannot hold one request of --context {options.context}.")
    if pages > fitting:
        raise LoadError(
            f"The KV pool needs {pages * PAGE_TOKENS} tokens, and free memory holds {fitting * PAGE_TOKENS}. "
            "Lower --context or --kv-tokens, or try --quantize q8_0."
        )
    return pages
