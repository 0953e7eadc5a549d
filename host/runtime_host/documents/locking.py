"""What agent-hitch's locks and ours share, and the one view of both that serving uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from .fields import Amount, ContentId, Count, Fraction, Positive, Text
from .reader import Document, Part, Problem, Problems

Profile = Literal["baseline", "throughput"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$")]
Share = Annotated[float, Field(gt=0, le=1)]


def running_requests(profile: Profile, backend: str) -> int:
    return 1 if profile == "baseline" else 8 if backend == "cuda" else 2


def cache_mode(profile: Profile) -> str:
    return "disabled" if profile == "baseline" else "radix"


class ModelFile(Part):
    path: Text
    size: Count
    sha256: ContentId


class NodeBinding(Document):
    """The one node that may serve a lock."""

    schema_version: Literal["2"]
    node_id: Name
    generation: Name
    runtime_digest: ContentId
    launcher: Literal["process"]


class PrefixCache(Part):
    mode: Literal["disabled", "radix"]
    scope: Literal["run", "eval"]
    initial_state: Literal["empty"]


class Limits(Part):
    context_tokens_per_request: Positive
    max_running_requests: Positive
    max_queued_requests: Count
    prefix_cache: PrefixCache
    deterministic_inference: bool
    startup_timeout_ms: Positive
    queue_timeout_ms: Positive
    request_timeout_ms: Positive
    idle_ttl_ms: Count

    def rules(self, profile: Profile, total_tokens: int | None) -> Problems:
        if self.prefix_cache.mode != (mode := cache_mode(profile)):
            yield Problem("execution.prefix_cache.mode", f"should be {mode} in the {profile} profile")
        if self.prefix_cache.scope != "eval":
            yield Problem("execution.prefix_cache.scope", "should be eval")
        if total_tokens is not None and total_tokens < self.context_tokens_per_request:
            yield Problem("execution.max_total_tokens", "is less than context_tokens_per_request")


class Generation(Part):
    temperature: Amount
    top_p: Fraction
    top_k: Count
    min_p: Fraction
    repetition_penalty: float = Field(gt=0)
    seed: int
    max_output_tokens: Positive
    override_policy: Literal["reject-conflicts"]

    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"max_output_tokens", "override_policy"})


class Tools(Part):
    tool_calls: bool
    parallel_tool_calls: bool

    def rules(self) -> Problems:
        if self.parallel_tool_calls and not self.tool_calls:
            yield Problem("protocol.parallel_tool_calls", "needs tool_calls")


@dataclass(frozen=True)
class Terms:
    """What a lock of either format asks of the server."""

    backend: str
    options: Mapping[str, Any]
    """Fields of `spec.Options`."""
    drafts: bool
    limits: Limits
    settings: Mapping[str, Any]
    """Fields of `chat.Request`, which a request may leave out or repeat."""
    max_output_tokens: int
    tools: bool
    any_effort: bool = False
    """Whether a request may choose its `reasoning_effort`."""
    date: datetime | None = None
    """What the chat template takes for the present."""
