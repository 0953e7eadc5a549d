"""Loads the strategies that the executor knows."""

import math

from runtime_host.models import Model, load_model
from runtime_host.spec import Artifact, Device, EngineInfo, Linear, LoadError, RecurrentSpace, Strategy

from .lowering import compile_graph, with_spaces
from .speculation import Drafter, Speculator

MOST_AUTO_WEIGHTS = 400_000_000
"""Up to here a 4-bit copy takes about 250 MB at most, which "auto" may spend without being asked."""


def load_strategy(device: Device, model: Model, info: EngineInfo, strategy: Strategy) -> Speculator:
    match strategy:
        case Strategy("auto", None):
            weights = sum(math.prod(op.weight.shape) for op in model.decoder.ops if isinstance(op, Linear))
            pays = "q4_0" in device.formats and info.precision != "q4_0" and weights <= MOST_AUTO_WEIGHTS
            return load_strategy(device, model, info, Strategy("self_draft" if pays else "prompt_lookup"))
        case Strategy("prompt_lookup", None):
            return Speculator(strategy.name)
        case Strategy("self_draft", None):
            return Speculator(strategy.name, _self_draft(device, model, info))
        case Strategy("draft_model", Artifact() as artifact):
            return Speculator(strategy.name, _draft_model(device, info, artifact))
    raise LoadError(f"Unknown strategy {strategy.name!r}, or its draft model is missing or not wanted.")


def _self_draft(device: Device, model: Model, info: EngineInfo) -> Drafter:
    if "q4_0" not in device.formats or info.precision == "q4_0":
        raise LoadError("A model drafts for itself in q4_0, so it must run in a larger format on a backend with q4_0.")
    program = compile_graph(model.sampler, device, info.tick_rows, info.max_lanes, "q4_0")
    return Drafter(program, (), info.tick_rows, info.context)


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
    program = compile_graph(
        model.sampler, device, info.tick_rows, info.max_lanes, "q8_0" if "q8_0" in device.formats else None
    )
    fitting = device.free_bytes() // (info.page_bytes + sum(map(device.page_bytes, model.spaces)))
    if fitting < info.pages:
        raise LoadError(f"With the draft model, free memory holds at most --kv-tokens {fitting * info.page_tokens}.")
    for space in model.spaces:
        device.allocate(space, info.pages)
    return Drafter(program, [space.name for space in model.spaces], info.tick_rows, model.context)
