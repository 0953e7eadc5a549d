"""Loads the strategies that the executor knows."""

from dataclasses import replace
from typing import Any

from runtime_host.models import Model, load_model
from runtime_host.spec import Artifact, Device, EngineInfo, KVSpace, LoadError, Strategy

from .lowering import compile_graph, substitute
from .speculation import Drafter, Speculator


def load_strategy(device: Device, model: Model, info: EngineInfo, strategy: Strategy) -> Speculator:
    match strategy:
        case Strategy("auto" | "prompt_lookup", None):
            return Speculator("prompt_lookup")
        case Strategy("self_draft", None):
            if "q4_0" not in device.formats or info.precision == "q4_0":
                raise LoadError(
                    "A model drafts for itself in q4_0, so the backend must run that and the model must be larger."
                )
            program = compile_graph(model.sampler, device, info.tick_rows, info.max_lanes, "q4_0")
            return Speculator(
                strategy.name, Drafter(program, [space.name for space in model.spaces], True, info.tick_rows)
            )
        case Strategy("draft_model", Artifact() as artifact):
            return Speculator(strategy.name, _draft_model(device, info, artifact))
    raise LoadError(f"Unknown strategy {strategy.name!r}, or its draft model is missing or not wanted.")


def _draft_model(device: Device, info: EngineInfo, artifact: Artifact) -> Drafter:
    try:
        model = load_model(artifact.path, info.context)
    except LoadError as error:
        raise LoadError(f"The draft model cannot be used: {error}") from error
    if model.vocabulary != info.vocabulary:
        raise LoadError(f"The draft model has {model.vocabulary} tokens, and the model has {info.vocabulary}.")
    spaces: dict[Any, Any] = {space: replace(space, name=f"{artifact.path}:{space.name}") for space in model.spaces}
    graph = substitute(model.sampler, KVSpace, spaces.__getitem__)
    # A draft's precision changes no output, so it runs in the format that drafts fastest while it still agrees.
    program = compile_graph(graph, device, info.tick_rows, info.max_lanes, "q8_0" if "q8_0" in device.formats else None)
    if info.pages * (info.page_bytes + sum(map(device.page_bytes, spaces.values()))) > device.free_bytes():
        raise LoadError("The draft model's KV pool does not fit in free memory. Lower --kv-tokens.")
    for space in spaces.values():
        device.allocate(space, info.pages)
    return Drafter(program, [space.name for space in spaces.values()], False, info.tick_rows)
