"""The shape of an Eliza-1 bundle manifest."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from runtime_host.spec import Artifact

from .eliza_rules import contract
from .fields import Amount, Flag, Fraction, Moment, Omitted, Positive, Text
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
)
from .reader import Document, Problem, Problems


class Ancestor(Camel):
    base: Text
    license: Text


class Lineage(Camel):
    text: Ancestor
    voice: Ancestor
    drafter: Omitted[Ancestor] = None
    asr: Omitted[Ancestor] = None
    embedding: Omitted[Ancestor] = None
    imagegen: Omitted[Ancestor] = None
    vision: Omitted[Ancestor] = None
    vad: Omitted[Ancestor] = None
    wakeword: Omitted[Ancestor] = None
    turn: Omitted[Ancestor] = None
    emotion: Omitted[Ancestor] = None


class File(HashedFile):
    ctx: Omitted[Annotated[int, Field(ge=131072)]] = None
    runtime_class: Literal["llama-cpp", "litert-lm"] = "llama-cpp"


class Files(Camel):
    text: list[File] = Field(min_length=1)
    voice: list[File] = Field(min_length=1)
    asr: list[File]
    vision: list[File]
    mtp: list[File]
    cache: list[File] = Field(min_length=1)
    embedding: list[File] = Field([])
    imagegen: list[File] = Field([])
    vad: list[File] = Field([])
    wakeword: list[File] = Field([])
    turn: list[File] = Field([])
    emotion: list[File] = Field([])


class Backends(Camel):
    metal: BackendStatus
    vulkan: BackendStatus
    cuda: BackendStatus
    rocm: BackendStatus
    cpu: BackendStatus


class Speculation(Camel):
    model_config = ConfigDict(extra="allow")

    enabled: Omitted[bool] = None
    capability: Omitted[Text] = None
    spec_type: Omitted[Text] = None
    model: Omitted[Text] = None
    max_draft_tokens: Omitted[Positive] = None
    failure: Omitted[Text] = None


class Kernels(Camel):
    required: list[KernelName] = Field(min_length=1)
    optional: list[KernelName]
    verified_backends: Backends
    recipe_manifest: Omitted[Recipes] = None
    spec_decode: Omitted[Speculation] = None
    eagle3: Omitted[Speculation] = None


class Eval(Camel):
    passed: bool


class ScoreEval(Eval):
    score: Fraction


class VoiceEval(Eval):
    rtf: Amount


class AsrEval(Eval):
    wer: Amount


class VadEval(Eval):
    median: Amount
    boundary_ms: Omitted[Amount] = None
    endpoint_ms: Omitted[Amount] = None
    false_barge_in_rate: Omitted[Fraction] = None


class ExpressiveEval(Eval):
    tag_faithfulness: Fraction
    mos_expressive: Amount
    tag_leakage: Amount


class MtpEval(Eval):
    acceptance_rate: Fraction | None
    speedup: Amount | None


class SpeculationEval(Camel):
    acceptance_rate: Fraction | None = None
    speedup: Amount | None = None
    passed: Omitted[bool] = None
    passes: Omitted[bool] = Field(None, alias="pass")
    failure: Omitted[Text] = None


class TurnEval(Eval):
    f1: Fraction
    mean_latency_ms: Amount


class EmotionEval(Eval):
    macro_f1_meld: Fraction
    macro_f1_iemocap: Fraction
    mean_latency_ms: Amount


class Evals(Camel):
    text_eval: ScoreEval
    voice_rtf: VoiceEval
    e2e_loop_ok: bool = Field(alias="e2eLoopOk")
    thirty_turn_ok: bool
    asr_wer: Omitted[AsrEval] = None
    embed_mteb: Omitted[ScoreEval] = None
    vad_latency_ms: Omitted[VadEval] = None
    expressive: Omitted[ExpressiveEval] = None
    mtp: Omitted[MtpEval] = None
    spec_decode: Omitted[SpeculationEval] = None
    eagle3: Omitted[SpeculationEval] = None
    turn_detector: Omitted[TurnEval] = None
    emotion_classifier: Omitted[EmotionEval] = None


class VoiceCache(Camel):
    speaker_preset: Text
    phrase_cache_seed: Text


class Voice(Camel):
    version: Text
    frozen: Flag[Literal[True]]
    cache: VoiceCache
    capabilities: list[Literal["tts", "emotion-tags", "singing"]]


class Source(Camel):
    repo: Text
    file: Omitted[Text] = None
    converted_via: Omitted[Text] = None
    note: Omitted[Text] = None


class Sources(Camel):
    text: Omitted[Source] = None
    voice: Omitted[Source] = None
    asr: Omitted[Source] = None
    vad: Omitted[Source] = None
    embedding: Omitted[Source] = None
    imagegen: Omitted[Source] = None
    vision: Omitted[Source] = None
    drafter: Omitted[Source] = None


class Provenance(Camel):
    release_state: Literal["local-standin", "base-v1-candidate", "base-v1", "finetuned-v2", "upload-candidate", "final"]
    finetuned: bool
    source_models: Sources


class Tokenizer(Camel):
    family: str
    vocab_size: Positive


class ElizaManifest(Camel, Document):
    """An Eliza-1 bundle manifest, version 1."""

    model_config = ConfigDict(
        json_schema_extra={
            "not": {
                "required": ["releaseChannel"],
                "properties": {"releaseChannel": {"const": "base-v1"}, "defaultEligible": {"const": True}},
            }
        }
    )

    address: Omitted[Literal["https://elizaos.ai/schemas/eliza-1.manifest.v1.json"]] = Field(None, alias="$schema")
    schema_version: Omitted[str | int] = None
    id: Text
    tier: Literal["2b", "4b", "9b", "27b", "27b-256k"]
    version: str = Field(pattern=r"^[0-9]+\.[0-9]+\.[0-9]+(-[A-Za-z0-9.-]+)?$")
    published_at: Moment
    lineage: Lineage
    files: Files
    kernels: Kernels
    evals: Evals
    ram_budget_mb: RamBudget
    default_eligible: bool
    voice: Omitted[Voice] = None
    provenance: Omitted[Provenance] = None
    release_channel: Literal["recommended", "base-v1"] = "recommended"
    tokenizer: Omitted[Tokenizer] = None
    kv: Omitted[str] = None
    mtp: Literal["separate-drafter", "embedded-draft-head"] = "separate-drafter"

    def conditions(self) -> Problems:
        if self.release_channel == "base-v1" and self.default_eligible:
            yield Problem("defaultEligible", "must be false on the base-v1 channel")

    def rules(self) -> Problems:
        return contract(self)

    def bundle(self, file: Path) -> Bundle:
        parts = [
            Component(
                "drafter" if role == "mtp" else role,
                Artifact(file.absolute().parent / entry.path, entry.runtime_class),
                place := f"files.{role}[{index}]",
                (Listed(place, entry.path, entry.sha256),),
                entry.ctx,
            )
            for role, entries in self.files
            for index, entry in enumerate(entries)
        ]
        return Bundle(
            file,
            self.id,
            own=False,
            texts=tuple(sorted((part for part in parts if part.role == "text"), key=lambda part: -(part.context or 0))),
            others=tuple(part for part in parts if part.role != "text"),
            required_kernels=tuple(self.kernels.required),
            verified=dict(self.kernels.verified_backends),
            ram=self.ram_budget_mb,
            notices=layout_notices(self.kernels.recipe_manifest),
        )
