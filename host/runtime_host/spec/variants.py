"""Ways in which one lane's model may differ from its neighbours', or be asked for more than a token."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from .hooks import hookspec


class Adapter(NamedTuple):
    handle: int
    """For `Generation.adapter`. It is never 0, and never used again."""
    digest: str
    """The SHA-256 of all in it that decides a result."""


class Steering(NamedTuple):
    deltas: tuple[tuple[int, int, float], ...]
    """(layer, neuron, amount): what to add to that input of the layer's down projection."""
    start: int = 0
    end: int | None = None
    """Only rows at the positions from `start` to before `end` are steered."""


class Probe(NamedTuple):
    """In place of a draw, each Drawn has (column, value) pairs as its alternatives, and the largest as its token."""

    of: Literal["logits", "norms"]
    """The columns of "norms" are the layers, and its values the lengths of their outputs."""
    columns: tuple[int, ...]
    """If there are none, all."""


class VariantHooks(Protocol):
    """Needed with the capability "variants", which covers `Generation.probe` too."""

    @hookspec(firstresult=True)
    def lora_load(self, folders: Sequence[Path]) -> list[Adapter]:
        """Load PEFT adapters, or raise LoadError and load none."""

    @hookspec(firstresult=True)
    def lora_unload(self, handle: int) -> None:
        """Free an adapter. Raises StateError while a lane has it. One that is gone already is no error."""

    @hookspec(firstresult=True)
    def steering_register(self, neurons: Collection[tuple[int, int]]) -> None:
        """Let lanes steer these (layer, neuron) pairs as well, or raise LoadError."""
