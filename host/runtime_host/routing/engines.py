"""Hold the Engine that a backend opens to the contract."""

from runtime_host.spec import (
    Certificate,
    Engine,
    Exactness,
    LoadError,
    MediaHooks,
    StateHooks,
    Strategy,
    VariantHooks,
)

from .plugins import register

OPTIONAL_HOOKS = {
    "space_match": "seeds",
    "seed_acquire": "seeds",
    "seed_release": "seeds",
    **{hook: "state" for hook in vars(StateHooks) if not hook.startswith("_")},
    **{hook: "variants" for hook in vars(VariantHooks) if not hook.startswith("_")},
    **{hook: "images" for hook in vars(MediaHooks) if not hook.startswith("_")},
    "strategy_register": "strategies",
    "grammar_tokenizer": "grammars",
    "grammar_create": "grammars",
    "grammar_free": "grammars",
    "embed": "embeddings",
    "transcribe": "transcription",
}
"""The capability that calls for each. Every other hook is required."""


def check_engine(engine: Engine, backend: str) -> None:
    """Refuse a misspelt, missing or mis-declared hook. An Engine that passes is called directly, not through pluggy."""
    name = f"The Engine of {backend}"
    missing = []
    for hook, caller in vars(register(engine, Engine, name).hook).items():
        if not caller.get_hookimpls():
            missing.append(hook)
        for implementation in caller.get_hookimpls():
            if implementation.argnames != caller.spec.argnames or implementation.function != getattr(engine, hook, 0):
                raise LoadError(f"{name} must declare {hook}({', '.join(('self', *caller.spec.argnames))}).")
    for hook in sorted(missing, key=OPTIONAL_HOOKS.__contains__):
        if hook not in OPTIONAL_HOOKS or engine.describe().capability(OPTIONAL_HOOKS[hook]) is True:
            raise LoadError(f"{name} has no {hook} hook marked with @hookimpl.")


def certify(engine: Engine, strategy: Strategy) -> Certificate | None:
    """Register a strategy that keeps the Engine's promises. If there is none, "auto" does without, and others fail."""
    info = engine.describe()
    verdict = info.capability("strategies")
    if verdict is True:
        certificate = engine.strategy_register(strategy)
        floor = Exactness.SEED_PATH_INVARIANT if info.capability("exact") is True else Exactness.DISTRIBUTION_EXACT
        if certificate.exactness >= floor:
            return certificate
        verdict = f"With {certificate.name}, this backend's replies would change."
    if strategy.name != "auto":
        raise LoadError(f"Cannot use --draft. {verdict}")
    return None
