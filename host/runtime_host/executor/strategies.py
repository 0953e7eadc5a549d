"""Loads the strategies that the executor knows."""

import math
from typing import cast

from runtime_host.models import Model, load_model
from runtime_host.spec import (
    Artifact,
    Device,
    Embed,
    EngineInfo,
    Experts,
    Format,
    Linear,
    LoadError,
    Program,
    RecurrentSpace,
    Strategy,
)

from .lowering import compile_graph, lower, shrinks, with_spaces
from .speculation import Drafter, Speculator

MOST_AUTO_WEIGHTS = 400_000_000
"""Up to here a 4-bit copy takes about 250 MB at most, which "auto" may spend without being asked."""


def load_strategy(device: Device, model: Model, info: EngineInfo, strategy: Strategy) -> Speculator:
    precision = cast(Format, info.precision)
    match strategy:
        case Strategy("auto", None):
            ops = model.decoder.ops
            matrices = [op.weight for op in ops if isinstance(op, Linear)]
            matrices += [op.table for op in ops if isinstance(op, Embed) and op.by == "token"]
            matrices += [matrix for op in ops if isinstance(op, Experts) for matrix in (op.gate, op.up, op.down)]
            weights = sum(math.prod(matrix.shape) for matrix in set(matrices))
            large = not shrinks("q8_0", precision)  # Below that, a draft costs nearly as much as a step.
            pays = "q4_0" in device.formats and large and weights <= min(MOST_AUTO_WEIGHTS, device.free_bytes())
            return load_strategy(device, model, info, Strategy("self_draft" if pays else "prompt_lookup"))
        case Strategy("prompt_lookup", None):
            return Speculator(strategy.name)
        case Strategy("self_draft", None):
            if "q4_0" not in device.formats or not shrinks(precision, "q4_0"):
                raise LoadError(
                    "A model drafts for itself in q4_0, so it must run in a larger format on a backend with q4_0."
                )
            return Speculator(
                strategy.name, Drafter(_compile(device, model, info, "q4_0"), (), info.tick_rows, info.context)
            )
        case Strategy("draft_model", Artifact() as artifact):
            return Speculator(strategy.name, _draft_model(device, info, artifact))
    raise LoadError(f"Unknown strategy {strategy.name!r}, or its draft model is missing or not wanted.")


def _compile(device: Device, model: Model, info: EngineInfo, format: Format | None) -> Program:
    graph = lower(model.sampler, device, format)
    if (size := graph.weight_bytes) > (free := device.free_bytes()):
        raise LoadError(
            f"The draft's weights need {size >> 20:,} MiB, and {free >> 20:,} are free. Try --draft lookup."
        )
    return compile_graph(graph, device, info.tick_rows, info.max_lanes)


def _draft_model(device: Device, info: EngineInfo, artifact: Artifact) -> Drafter:
    try:
        model = load_model(artifact.path, min(load_model(artifact.path).context, info.context))
    except LoadError as error:
        raise LoadError(f"The draft model cannot be used: {error}") from error
    if model.vocabulary != info.vocabulary:
        raise LoadError(f"The draft model has {model.vocabulary} tokens, and the model has {info.vocabulary}.")
    if any(isinstance(space, RecurrentSpace) for space in model.spaces):
        raise LoadError("A draft model cannot have recurrent layers. Try --draft self or --draft lookup.")
    model = with_spaces(model, f"{artifact.path}:", window=None)
    # A draft's precision changes no output, so it runs in the format that drafts fastest while it still agrees.
    program = _compile(device, model, info, "q8_0" if "q8_0" in device.formats else None)
    fitting = device.free_bytes() // (info.page_bytes + sum(map(device.page_bytes, model.spaces)))
    if fitting < info.pages:
        raise LoadError(f"With the draft model, free memory holds at most --kv-tokens {fitting * info.page_tokens}.")
    for space in model.spaces:
        device.allocate(space, info.pages)
    return Drafter(program, [space.name for space in model.spaces], info.tick_rows, model.context)
