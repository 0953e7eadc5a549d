"""Our own inference lock, with the runtime manifest that it holds."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from .fields import ContentId, Moment, Omitted, Positive, Text
from .ids import id_rule, without
from .locking import Generation, Limits, ModelFile, NodeBinding, Profile, Share, Terms, Tools
from .reader import Document, Part, Problem, Problems, shown

OPTIONS = {
    "quantize": "quantize",
    "kv_cache": "kv_cache",
    "context": "context_tokens_per_request",
    "kv_tokens": "max_total_tokens",
    "max_lanes": "max_running_requests",
    "threads": "cpu_threads",
    "mem_fraction_static": "mem_fraction_static",
    "cuda_graph": "cuda_graph",
    "overlap_schedule": "overlap_schedule",
    "device_constraint": "device_constraint",
    "delegate": "delegate",
}
"""The field of `execution` that holds each of `spec.Options`."""


class ModelManifest(Part):
    runtime_class: Text
    files: list[ModelFile] = Field(min_length=1)
    """Every file that loading reads. A model that is one file is listed as ".", so that it may be renamed."""
    chat_template: ContentId | None
    """The hash of a template that takes the place of the model's."""

    def differences(self, locked: "ModelManifest") -> Problems:
        ours, theirs = ({file.path: file for file in each.files} for each in (self, locked))
        for path in sorted(ours.keys() | theirs.keys()):
            if ours.get(path) != theirs.get(path):
                change = "is missing" if path not in ours else "has changed" if path in theirs else "is new"
                yield Problem("model.files", f"the model has drifted: {'its file' if path == '.' else path} {change}")
        if self.runtime_class != locked.runtime_class:
            yield Problem("model.runtime_class", f"the model has drifted: it is {self.runtime_class}")
        if self.chat_template != locked.chat_template:
            advice = "name the same file with" if locked.chat_template else "the lock was made without"
            yield Problem("model.chat_template", f"the template has drifted: {advice} --chat-template")


class RuntimeManifest(Part):
    """The code and the hardware that decide a reply."""

    version: Text
    backend: Text
    instruction_set: Text
    """Or the kind of accelerator."""
    weight_format: str
    """As the kernels read them."""
    kv_formats: list[Text]
    arithmetic_id: Text
    source_digest: ContentId
    """Of the host's own code."""
    packages: dict[str, Text]
    """The versions of Python and of the libraries that turn text into tokens, grammars and numbers."""

    def differences(self, locked: "RuntimeManifest") -> Problems:
        ours, theirs = (without(each, "packages") for each in (self, locked))
        for fields, each in ((ours, self), (theirs, locked)):
            fields |= {f"packages.{name}": version for name, version in each.packages.items()}
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                cause = f"the runtime has drifted from {shown(theirs.get(name))} to {shown(ours.get(name))}"
                yield Problem(f"runtime.{name}", cause)


class Execution(Limits):
    """A null leaves the choice to the backend."""

    max_total_tokens: Positive | None
    quantize: Text | None
    kv_cache: Text | None
    speculative_decoding: bool
    cpu_threads: Positive | None
    mem_fraction_static: Share | None
    cuda_graph: bool | None
    overlap_schedule: bool | None
    device_constraint: Text | None
    delegate: Literal["cpu", "gpu", "npu"] | None


class OwnGeneration(Generation):
    frequency_penalty: float = Field(ge=-2, le=2)
    presence_penalty: float = Field(ge=-2, le=2)
    stop: list[Text]
    reasoning_effort: Text | None


class Protocol(Tools):
    template_date: Moment | None
    """What a chat template that prints the date takes for the present."""


class Lock(Document):
    """A runtime-host inference lock, version 1."""

    schema_version: Literal["1"]
    engine: Literal["runtime-host"]
    inference_id: ContentId
    """The id of the whole lock, without this field."""
    model_id: ContentId
    """The id of `model`."""
    runtime_id: ContentId
    """The id of `runtime`."""
    profile: Profile
    execution: Execution
    generation: OwnGeneration
    protocol: Protocol
    model_node: Omitted[NodeBinding] = None
    runtime: RuntimeManifest
    model: ModelManifest

    def rules(self) -> Problems:
        yield from self.execution.rules(self.profile, self.execution.max_total_tokens)
        yield from self.protocol.rules()
        if self.model_node and self.model_node.runtime_digest != self.runtime_id:
            yield Problem("model_node.runtime_digest", "should be the runtime_id")
        yield from id_rule("model_id", self.model_id, self.model.as_json())
        yield from id_rule("runtime_id", self.runtime_id, self.runtime.as_json())
        yield from id_rule("inference_id", self.inference_id, without(self, "inference_id"))

    def terms(self) -> Terms:
        date = self.protocol.template_date
        return Terms(
            self.runtime.backend,
            {option: getattr(self.execution, field) for option, field in OPTIONS.items()},
            drafts=self.execution.speculative_decoding,
            limits=self.execution,
            settings=self.generation.settings() | {"parallel_tool_calls": self.protocol.parallel_tool_calls},
            max_output_tokens=self.generation.max_output_tokens,
            tools=self.protocol.tool_calls,
            date=datetime.fromisoformat(date.upper()).replace(tzinfo=None) if date else None,
        )
