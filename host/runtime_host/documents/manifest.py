"""What Eliza-1's manifest and ours share, and the one view of both that routing and serving use."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from runtime_host.spec import Artifact

from .fields import Omitted, Positive, Sha256, Text
from .reader import Part, Problem, Problems, shown

KernelName = Literal["turboquant_q3", "turboquant_q4", "qjl", "polarquant", "turbo3_tcq"]
LAYOUTS = {
    "turbo3": "block_turbo3_0:v1",
    "turbo4": "block_turbo4_0:v1",
    "turbo3_tcq": "block_turbo3_tcq:v1",
    "qjl1_256": "block_qjl1_256:v1:34bytes:packed",
    "polar_q4": "block_q4_polar:v1:82bytes:packed",
}
"""The block layout that our kernels implement, under each kernel's name in `recipeManifest`."""


class Camel(Part):
    model_config = ConfigDict(alias_generator=to_camel)


class HashedFile(Camel):
    path: Text
    """Relative to the manifest's folder, with forward slashes."""
    sha256: Sha256


class BackendStatus(Camel):
    status: Literal["pass", "fail", "skipped"]
    at_commit: Text
    report: Text
    device: Omitted[Text] = None
    caveat: Omitted[Text] = None


class RamBudget(Camel):
    """In MiB."""

    min: Positive
    recommended: Positive

    def rules(self) -> Problems:
        if self.recommended < self.min:
            yield Problem("ramBudgetMb.recommended", f"is less than min, {self.min}")


class Recipe(Camel):
    block_layout_version: Text
    codebook_hash: Text
    per_block_tolerance: float = Field(gt=0)


Recipes = Annotated[dict[str, Recipe], Field(min_length=1)]


def layout_rules(recipes: Mapping[str, Recipe] | None) -> Problems:
    for name, recipe in (recipes or {}).items():
        if name in LAYOUTS and recipe.block_layout_version != LAYOUTS[name]:
            cause = f"is {shown(recipe.block_layout_version)}, and this host's kernel has the layout {LAYOUTS[name]}"
            yield Problem(f"kernels.recipeManifest.{name}.blockLayoutVersion", cause)


class Listed(NamedTuple):
    place: str
    path: str
    sha256: str


@dataclass(frozen=True)
class Component:
    role: str
    """Such as "text", "drafter", "embedding", "asr", "vision" or "voice"."""
    artifact: Artifact
    """The file or folder to open, and its runtime class."""
    place: str
    """Where the manifest describes it."""
    files: tuple[Listed, ...]
    context: int | None = None


@dataclass(frozen=True)
class Bundle:
    """A manifest of either format."""

    file: Path
    name: str
    own: bool
    """Whether the manifest is ours, and not Eliza-1's."""
    texts: tuple[Component, ...]
    """Variants of the text model, of which one is served. Those with the longest context come first."""
    others: tuple[Component, ...]
    required_kernels: tuple[str, ...]
    verified: Mapping[str, BackendStatus]
    ram: RamBudget
    notices: tuple[str, ...] = ()
    """What could not be checked."""

    def slot(self, backend: str) -> str | None:
        """A backend's key in `verified`. Eliza-1 has five fixed ones, such as cpu for cpu_amx, and none for others."""
        if self.own:
            return backend
        return family if (family := backend.partition("_")[0]) in self.verified else None

    def status(self, backend: str) -> BackendStatus | None:
        return self.verified.get(self.slot(backend) or "")


def layout_notices(recipes: Mapping[str, Recipe] | None) -> tuple[str, ...]:
    unknown = [name for name in recipes or {} if name not in LAYOUTS]
    return tuple(f"This host has no kernel {shown(name)}, so its layout was not checked." for name in unknown)
