"""agent-hitch's inference lock and runtime manifest, versions 1 and 2, which describe SGLang."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from .fields import ContentId, Count, Flag, Omitted, Positive, Text, Whole
from .ids import id_rule, without
from .locking import Generation, Limits, NodeBinding, Profile, Share, Terms, Tools, running_requests
from .reader import Document, Part, Problem, Problems

No = Flag[Literal[False]]
One = Whole[Literal[1]]
BACKENDS = {"cpu": "cpu_amx", "cuda": "cuda", "metal": "metal_mlx"}
FORMATS = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}
"""Our names for SGLang's dtypes. It also takes ours."""


def _has(**fields: Any) -> dict[str, Any]:
    """A schema of an object with these fields, each given as its own schema or as its one value."""
    schemas = {name: value if isinstance(value, dict) else {"const": value} for name, value in fields.items()}
    return {"required": list(fields), "properties": schemas}


class Cpu(Part):
    backend: Literal["cpu"]
    cpu_threads: Positive
    numa_policy: Literal["single-node"]
    cpu_feature_requirement: Literal["amx"]
    overlap_schedule: No

    def options(self) -> dict[str, Any]:
        return {"threads": self.cpu_threads}


class Cuda(Part):
    backend: Literal["cuda"]
    device_constraint: Omitted[Text] = None
    mem_fraction_static: Share
    overlap_schedule: bool
    cuda_graph: Literal["enabled", "disabled"]

    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"backend"}) | {"cuda_graph": self.cuda_graph == "enabled"}


class Metal(Part):
    backend: Literal["metal"]
    mlx_quantization: Literal["none", "prequantized"]
    overlap_schedule: bool

    def options(self) -> dict[str, Any]:
        return {"overlap_schedule": self.overlap_schedule}


class HitchExecution(Limits):
    platform: Cpu | Cuda | Metal = Field(discriminator="backend")
    load_format: Literal["safetensors"]
    dtype: Text
    quantization: str | None
    tensor_parallel_size: One
    data_parallel_size: One
    pipeline_parallel_size: One
    max_total_tokens: Positive
    chunked_prefill_size: int = Field(ge=-1)
    max_prefill_tokens: Positive
    kv_cache_dtype: Text
    attention_backend: Text
    sampling_backend: Text
    hicache: No
    speculative_decoding: No
    cpu_offload_gb: Whole[Literal[0]]


class HitchProtocol(Tools):
    api: Literal["responses", "chat-completions"]
    streaming: bool
    input_modalities: list[Literal["text"]] = Field(min_length=1, max_length=1)
    tool_call_parser: str | None
    reasoning_parser: str | None
    compatibility_profile_id: ContentId


class Resources(Part):
    cpu_millis: Count
    memory_bytes: Count
    container_slots: Count
    build_slots: Count
    gpu_count: Count = 0
    ephemeral_disk_bytes: Omitted[Count] = None


class HitchLock(Document):
    """An agent-hitch inference lock, version 1 or 2."""

    model_config = ConfigDict(
        json_schema_extra={
            "if": _has(schema_version="2"),
            "then": _has(
                model_node={},
                resources=_has(container_slots=0),
                execution=_has(platform=_has(backend="cuda", device_constraint={})),
            ),
            "else": {"not": _has(model_node={}), **_has(resources=_has(container_slots={"minimum": 1}))},
        }
    )

    schema_version: Literal["1", "2"]
    engine: Literal["sglang"]
    model_id: ContentId
    runtime_id: ContentId
    inference_id: ContentId
    profile: Profile
    execution: HitchExecution
    generation: Generation
    protocol: HitchProtocol
    resources: Resources
    model_node: Omitted[NodeBinding] = None

    def conditions(self) -> Problems:
        bound, platform = self.schema_version == "2", self.execution.platform
        if bound != bool(self.model_node):
            yield Problem("model_node", "is missing, and version 2 needs it" if bound else "needs version 2")
        if bound == bool(self.resources.container_slots):
            yield Problem("resources.container_slots", "should be 0 in version 2, and at least 1 in version 1")
        if bound and not (isinstance(platform, Cuda) and platform.device_constraint):
            yield Problem("execution.platform", "should be cuda, with a device_constraint, in version 2")

    def rules(self) -> Problems:
        execution, resources, backend = self.execution, self.resources, self.execution.platform.backend
        running = running_requests(self.profile, backend)
        for name in ("max_running_requests", "max_queued_requests"):
            if getattr(execution, name) != running:
                yield Problem(f"execution.{name}", f"should be {running} in the {self.profile} profile on {backend}")
        yield from execution.rules(self.profile, execution.max_total_tokens)
        if execution.max_prefill_tokens > execution.context_tokens_per_request:
            yield Problem("execution.max_prefill_tokens", "is more than context_tokens_per_request")
        yield from self.protocol.rules()
        for name in ("cpu_millis", "memory_bytes"):
            if not getattr(resources, name):
                yield Problem(f"resources.{name}", "should be above 0")
        if resources.build_slots:
            yield Problem("resources.build_slots", "should be 0")
        if resources.gpu_count != (gpus := int(backend == "cuda")):
            yield Problem("resources.gpu_count", f"should be {gpus} on {backend}")
        yield from id_rule("inference_id", self.inference_id, without(self, "inference_id"))

    def terms(self) -> Terms:
        execution, kv = self.execution, self.execution.kv_cache_dtype
        return Terms(
            BACKENDS[execution.platform.backend],
            {
                "quantize": None,
                "kv_cache": None if kv == "auto" else FORMATS.get(kv, kv),
                "context": execution.context_tokens_per_request,
                "kv_tokens": execution.max_total_tokens,
                "max_lanes": execution.max_running_requests,
                **execution.platform.options(),
            },
            drafts=False,
            limits=execution,
            settings=self.generation.settings() | {"parallel_tool_calls": self.protocol.parallel_tool_calls},
            max_output_tokens=self.generation.max_output_tokens,
            tools=self.protocol.tool_calls,
            any_effort=self.protocol.reasoning_parser is not None,
        )


class Image(Part):
    kind: Literal["oci"]
    image: Text
    image_digest: ContentId
    platform: Literal["linux/amd64"]


class Environment(Part):
    kind: Literal["python-env"]
    environment_digest: ContentId
    python_version: Text
    packages_digest: ContentId


class HitchRuntime(Document):
    """An agent-hitch runtime manifest, version 1 or 2."""

    model_config = ConfigDict(
        json_schema_extra={
            "if": _has(schema_version="1"),
            "then": {
                **_has(sglang_commit={"type": "string"}),
                "if": _has(backend="metal"),
                "then": _has(package=_has(kind="python-env")),
                "else": _has(package=_has(kind="oci")),
            },
            "else": {"not": _has(sglang_commit=None, package=_has(kind="oci"))},
        }
    )

    schema_version: Literal["1", "2"]
    runtime_id: ContentId
    engine: Literal["sglang"]
    sglang_version: str = Field(pattern=r"^v?[0-9]+\.[0-9]+\.[0-9]+")
    sglang_commit: Annotated[str, Field(pattern=r"^[a-f0-9]{40}$")] | None
    backend: Literal["cpu", "cuda", "metal"]
    package: Image | Environment = Field(discriminator="kind")
    compatibility_profile: Text

    def conditions(self) -> Problems:
        if self.sglang_commit is None and (self.schema_version, self.package.kind) != ("2", "python-env"):
            yield Problem("sglang_commit", "may be null only for a python-env in version 2")
        kind = "python-env" if self.backend == "metal" else "oci"
        if self.schema_version == "1" and self.package.kind != kind:
            yield Problem("package.kind", f"should be {kind} for {self.backend} in version 1")

    def rules(self) -> Problems:
        return id_rule("runtime_id", self.runtime_id, without(self, "runtime_id"))

    def differences(self, lock: HitchLock) -> Problems:
        """Where a lock does not describe this runtime."""
        if lock.runtime_id != self.runtime_id:
            yield Problem("runtime_id", f"is not that of the runtime manifest, {self.runtime_id}")
        if lock.execution.platform.backend != self.backend:
            yield Problem("execution.platform.backend", f"is not the runtime's, {self.backend}")
        environment = self.package.environment_digest if isinstance(self.package, Environment) else None
        if lock.model_node and lock.model_node.runtime_digest != environment:
            yield Problem("model_node.runtime_digest", "is not the runtime's package.environment_digest")
        if lock.model_node and self.compatibility_profile != "gear-model-node-v2":
            yield Problem("model_node", "needs a runtime whose compatibility_profile is gear-model-node-v2")
