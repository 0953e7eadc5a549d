"""Loads a model onto a Device."""

from functools import cache, partial
from typing import cast

from runtime_host.models import load_model
from runtime_host.models.decoder import products
from runtime_host.models.embedding import embeds, load_embedding
from runtime_host.models.whisper import is_whisper, load_whisper
from runtime_host.spec import (
    PAGE_TOKENS,
    SPARE_SEQUENCES,
    Artifact,
    Device,
    Engine,
    EngineInfo,
    Graph,
    KVSpace,
    Options,
    habits_of,
)

from .embedder import Embedder
from .engine import Executor
from .identity import graph_digest, host_digest
from .lowering import lower, run_precision, with_spaces
from .programs import Programs
from .sight import Sight
from .sizing import divide
from .spaces import Spaces
from .stages import Stages
from .strategies import load_strategy
from .transcriber import open_transcriber

FEATURES = (
    *("seeds", "state", "variants", "strategies", "grammars"),
    *("logprobs", "prompt_logprobs", "logit_bias", "penalties"),
    *("penalty_window", "min_tokens", "token_filters", "thinking_budget"),
)
BLIND = "This model reads only text here. For images, use a SmolVLM or Idefics3 model."


def open_engine(device: Device, artifact: Artifact, options: Options) -> Engine:
    """Run a model on a Device, with batching, the prefix cache and sampling. The Engine then owns the Device."""
    try:
        if embeds(artifact.path):
            return cast(Engine, Embedder(device, load_embedding(artifact.path, options.context), options))
        if is_whisper(artifact.path):
            return cast(Engine, open_transcriber(device, load_whisper(artifact.path), options))
        return cast(Engine, _open(device, artifact, options))
    except BaseException:
        device.close()
        raise


def _open(device: Device, artifact: Artifact, options: Options) -> Executor:
    model = load_model(artifact.path, options.context)
    precision = run_precision(model.precision, options.quantize)
    if options.kv_cache:
        model = with_spaces(model, format=options.kv_cache)
    lanes = options.max_lanes or habits_of(device).lanes
    rows = max(habits_of(device).tick_rows, 2 * lanes)
    taps = {str(layer): op for layer, op in enumerate(model.hidden)}
    tapped = lower(Graph(taps, model.sampler.effects), device, options.quantize)
    graph = Graph({}, tapped.effects)
    hidden = list(tapped.outputs.values())
    programs = Programs(device, model, graph, hidden, rows)
    sight = Sight(device, model, model.vision, options.quantize) if model.vision else None
    lanes, pages, page_bytes, sizes = divide(device, model.spaces, options, lanes, rows, model.context)
    for space, size in sizes.items():
        device.allocate(space, size)
    spaces = Spaces(device, sizes, pages, lanes + SPARE_SEQUENCES)
    kv = "+".join(sorted({space.format for space in model.spaces if isinstance(space, KVSpace)}))
    info = EngineInfo(
        arithmetic_id=f"{device.arithmetic_id}/{host_digest()}/{precision}/kv-{kv}",
        capabilities={"exact": device.exact, "images": bool(sight) or BLIND, **dict.fromkeys(FEATURES, True)},
        vocabulary=model.vocabulary,
        context=min(model.context, pages * PAGE_TOKENS),
        max_lanes=lanes,
        tick_rows=rows,
        page_tokens=PAGE_TOKENS,
        pages=pages,
        page_bytes=page_bytes,
        step_bytes=round(sum(weight.size * share for _, weight, share in products(graph))),
        precision=precision,
        spaces=model.spaces,
        boundaries=bool(spaces.tails),
    )
    stages = Stages(graph, hidden[:-1], info.vocabulary, info.context, rows)
    whole = Graph(sight.graph.outputs if sight else {}, graph.effects)
    identity = cache(lambda: f"{info.arithmetic_id}/{graph_digest(whole)}")
    overlap = options.overlap_schedule is not False
    strategies = partial(load_strategy, device, model, info)
    return Executor(spaces, programs, info, strategies, stages, identity, overlap, sight)
