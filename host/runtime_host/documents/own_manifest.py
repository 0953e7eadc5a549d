"""Our own bundle manifest."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from runtime_host.spec import Artifact

from .fields import Omitted, Text, Whole
from .manifest import (
    BackendStatus,
    Bundle,
    Camel,
    Component,
    HashedFile,
    KernelName,
    Listed,
    RamBudget,
    Recipes,
    layout_notices,
    layout_rules,
)
from .reader import Document, Problems


class BundledModel(Camel):
    path: Text
    """The model's file or folder, relative to the manifest's folder."""
    runtime_class: Text
    weight_format: Text
    """The format of most of the stored weights."""
    files: list[HashedFile] = Field(min_length=1)
    """Every file that loading it reads."""


class Components(Camel):
    text: BundledModel
    drafter: Omitted[BundledModel] = None
    embedding: Omitted[BundledModel] = None
    asr: Omitted[BundledModel] = None


class Verification(BackendStatus):
    arithmetic_id: Omitted[Text] = None
    """It names the instruction set and the kernels that were checked."""


class OwnKernels(Camel):
    required: list[KernelName]
    verified_backends: dict[str, Verification]
    """By the backend's name."""
    recipe_manifest: Omitted[Recipes] = None


class Manifest(Camel, Document):
    """A runtime-host bundle manifest, version 1."""

    format: Literal["runtime-host-bundle"]
    schema_version: Whole[Literal[1]]
    id: Text
    components: Components
    kernels: OwnKernels
    ram_budget_mb: RamBudget

    def rules(self) -> Problems:
        yield from self.ram_budget_mb.rules()
        yield from layout_rules(self.kernels.recipe_manifest)

    def bundle(self, file: Path) -> Bundle:
        text, *others = (
            Component(
                role,
                Artifact(file.absolute().parent / model.path, model.runtime_class),
                place := f"components.{role}",
                tuple(Listed(f"{place}.files[{at}]", each.path, each.sha256) for at, each in enumerate(model.files)),
            )
            for role, model in self.components
            if model
        )
        return Bundle(
            file,
            self.id,
            own=True,
            texts=(text,),
            others=tuple(others),
            required_kernels=tuple(self.kernels.required),
            verified=self.kernels.verified_backends,
            ram=self.ram_budget_mb,
            notices=layout_notices(self.kernels.recipe_manifest),
        )
