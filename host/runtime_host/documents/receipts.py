"""A reply's receipt. Its hashes are made as openpond's are, and the fields that both have are named alike."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from .fields import Count, Moment, Positive, Sha256, Text
from .openpond import content_hash_rule
from .reader import Document, DocumentError, Json, Part, Problem, Problems, checked, read_json, shown

VERSION = "runtime-host.receipt.v1"
INGREDIENTS = {
    "requestHash": "the request",
    "model.weightsHash": "the model's weights",
    "model.configHash": "the model's configuration",
    "model.tokenizerHash": "the tokenizer",
    "model.templateHash": "the chat template",
    "adapterHash": "the adapter",
    "profileHash": "the steering profile",
    "lockHash": "the lock",
    "options.quantize": "--quantize",
    "options.kvCache": "--kv-cache",
    "options.context": "--context",
    "options.delegate": "--delegate",
    "runtime.backend": "the backend",
    "runtime.arithmeticId": "the arithmetic",
    "runtime.version": "runtime-host's version",
    "runtime.sourceHash": "runtime-host's source",
    "runtime.packagesHash": "the versions of Python and the libraries",
    "kernelRecordHash": "the device, its driver or the kernels' checks",
    "samplingSeed": "the sampling seed",
    "promptHash": "the prompt's tokens",
    "settingsHash": "the settings, tools or grammar",
}
"""What goes into a reply, by its place in the receipt. Causes come before their effects."""


class ModelIdentity(Part):
    """A model that is one file has only weights, and the hash of an empty list for its other files."""

    runtimeClass: Text
    weightsHash: Sha256
    configHash: Sha256
    tokenizerHash: Sha256
    templateHash: Sha256 | None


class Runtime(Part):
    version: Text
    backend: Text
    arithmeticId: Text
    sourceHash: Sha256
    packagesHash: Sha256


class Options(Part):
    """Those that can change a reply."""

    quantize: Literal["q8_0", "q4_0"] | None
    kvCache: Text | None
    context: Positive
    delegate: Literal["cpu", "gpu", "npu"] | None


class Sources(Part):
    """Where a replay looks for each ingredient, as it was typed."""

    model: Text
    chatTemplate: Text | None
    lock: Text | None
    adapter: Text | None
    profile: Text | None


class Choice(Part):
    finishReason: Literal["stop", "length", "tool_calls"] | None
    """Null if the reply was cancelled, failed or ran out of time before this choice had ended."""
    tokens: Count
    tokensHash: Sha256
    logprobsHash: Sha256 | None
    """Of the logprobs, or a decision's logits, if there are any."""


class Receipt(Document):
    """A runtime-host receipt, version 1."""

    schemaVersion: Literal["runtime-host.receipt.v1"]
    id: Text
    """The reply's."""
    endpoint: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/decisions",
        "/completion",
        "/infill",
    ]
    status: Literal["completed", "cancelled", "failed"]
    renderedAt: Moment
    """What the chat template took for the present, in the server's time zone, unless a lock pins that."""
    completedAt: Moment
    requestHash: Sha256
    promptHash: Sha256
    settingsHash: Sha256
    samplingSeed: str = Field(pattern=r"^[0-9]{1,20}$")
    """In decimal, since a JSON number may not hold 64 bits."""
    outputHash: Sha256
    choices: list[Choice] = Field(min_length=1)
    model: ModelIdentity | None
    """Null if the files were changed between the model's loading and their hashing."""
    modelHash: Sha256 | None
    adapterHash: Sha256 | None
    profileHash: Sha256 | None
    lockHash: Sha256 | None
    options: Options
    runtime: Runtime
    runtimeHash: Sha256
    kernelRecordHash: Sha256
    engineGeneration: Positive
    """How many times a server with this store of receipts had started the model."""
    cacheNamespace: Sha256
    exact: bool
    """False if the backend is not exact, or the request accepted lossy cached state. A replay may then differ."""
    sources: Sources
    contentHash: Sha256

    def rules(self) -> Problems:
        return content_hash_rule(self.as_json())

    def same_output(self, other: "Receipt") -> bool:
        return (self.outputHash, self.choices) == (other.outputHash, other.choices)

    def differences(self, replayed: "Receipt") -> list[Json]:
        """The ingredients that are not the same."""
        ours, theirs = self.as_json(), replayed.as_json()
        found = ((place, name, _at(ours, place), _at(theirs, place)) for place, name in INGREDIENTS.items())
        return [
            {"field": place, "ingredient": name, "receipt": then, "replay": now}
            for place, name, then, now in found
            if then != now
        ]


def read_receipt(file: Path) -> Receipt:
    data = read_json(file)
    if (version := data.get("schemaVersion")) != VERSION:
        cause = f"is not a receipt that this host reads: its schemaVersion is {shown(version)}, not {shown(VERSION)}"
        raise DocumentError(file, [Problem("", cause)])
    return checked(Receipt, data, file)


def _at(receipt: Json, place: str) -> object:
    outer, _, inner = place.partition(".")
    return (receipt[outer] or {}).get(inner) if inner else receipt[outer]
