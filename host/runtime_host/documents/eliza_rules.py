"""The rules between the fields of an Eliza-1 manifest."""

import re
from typing import TYPE_CHECKING

from pydantic.alias_generators import to_camel

from .manifest import layout_rules
from .reader import Problem, Problems

if TYPE_CHECKING:
    from .eliza import ElizaManifest

TIER_KERNEL = "turboquant_q4"
SPEAKER_PRESET = "cache/voice-preset-default.bin"
OPTIONAL = ("asr", "embedding", "imagegen", "vision", "vad", "wakeword", "turn", "emotion", "drafter")
SOURCED = ("text", "voice", "asr", "vad", "embedding", "vision", "imagegen", "drafter")
EVALS = {
    "asr": "asr_wer",
    "embedding": "embed_mteb",
    "vad": "vad_latency_ms",
    "turn": "turn_detector",
    "emotion": "emotion_classifier",
}
RELEASED = ("base-v1", "finetuned-v2", "final")
UNRELEASED = {"candidate", "staged", "dev", "local"}


def contract(manifest: "ElizaManifest") -> Problems:
    problems = [*_identity(manifest), *_files(manifest), *_evals(manifest), *_provenance(manifest)]
    problems += _release(manifest) if _strict(manifest) else _candidate(manifest)
    if problems and manifest.default_eligible:
        yield Problem("defaultEligible", "may be true only if the manifest breaks no rule")
    yield from problems
    yield from layout_rules(manifest.kernels.recipe_manifest)


def _strict(manifest: "ElizaManifest") -> bool:
    if manifest.default_eligible:
        return True
    if manifest.provenance:
        return manifest.provenance.release_state in RELEASED
    return UNRELEASED.isdisjoint(re.split("[.-]", manifest.version.partition("-")[2].lower()))


def _slot(role: str) -> str:
    return "mtp" if role == "drafter" else role


def _ships(manifest: "ElizaManifest", role: str) -> bool:
    return bool(getattr(manifest.files, _slot(role)))


def _statuses(manifest: "ElizaManifest") -> dict[str, str]:
    """Of the backends that the tier supports."""
    unsupported = ("cuda", "rocm") if manifest.tier == "2b" else ()
    return {name: entry.status for name, entry in manifest.kernels.verified_backends if name not in unsupported}


def _owed_evals(manifest: "ElizaManifest") -> dict[str, str]:
    """Each with what calls for it."""
    owed = {name: f"files.{role} has files" for role, name in EVALS.items() if _ships(manifest, role)}
    if manifest.voice and {"emotion-tags", "singing"}.intersection(manifest.voice.capabilities):
        owed["expressive"] = "the voice has emotion-tags or singing"
    return owed | {"mtp": "every tier drafts"}


def _identity(manifest: "ElizaManifest") -> Problems:
    stem = f"eliza-1-{manifest.tier}"
    if not f"{manifest.id}-".startswith(f"{stem}-"):
        yield Problem("id", f"should be {stem}, or start with {stem}-")
    yield from manifest.ram_budget_mb.rules()
    if TIER_KERNEL not in manifest.kernels.required:
        yield Problem("kernels.required", f"lacks {TIER_KERNEL}, which every tier requires")
    if manifest.tokenizer and manifest.tokenizer.family != "gemma4":
        yield Problem("tokenizer.family", "should be gemma4")
    if manifest.tokenizer and manifest.tokenizer.vocab_size != 262144:
        yield Problem("tokenizer.vocabSize", "should be 262144")


def _files(manifest: "ElizaManifest") -> Problems:
    files, drafter = manifest.files, f"mtp/drafter-{manifest.tier}.gguf"
    for index, entry in enumerate(files.text):
        if entry.ctx is None:
            yield Problem(f"files.text[{index}].ctx", "is missing: a text file states its context, of 131072 or more")
        if entry.path.endswith(("-32k.gguf", "-64k.gguf")):
            yield Problem(f"files.text[{index}].path", "names a variant with a context below 128k")
    if not files.vision:
        yield Problem("files.vision", "is empty, and every tier has vision")
    if manifest.mtp == "embedded-draft-head":
        if files.mtp:
            yield Problem("files.mtp", "should be empty, since the draft head is embedded")
    else:
        for index, entry in enumerate(files.mtp):
            if entry.path != drafter:
                yield Problem(f"files.mtp[{index}].path", f"should be {drafter}")
    if all(entry.path != SPEAKER_PRESET for entry in files.cache):
        yield Problem("files.cache", f"lacks {SPEAKER_PRESET}")
    if manifest.voice and manifest.voice.cache.speaker_preset != SPEAKER_PRESET:
        yield Problem("voice.cache.speakerPreset", f"should be {SPEAKER_PRESET}")
    for role in OPTIONAL:
        if _ships(manifest, role) and not getattr(manifest.lineage, role):
            yield Problem(f"lineage.{role}", f"is missing, though files.{_slot(role)} has files")
        if getattr(manifest.lineage, role) and not _ships(manifest, role):
            yield Problem(f"files.{_slot(role)}", f"is empty, though lineage.{role} is given")


def _evals(manifest: "ElizaManifest") -> Problems:
    evals = manifest.evals
    for name, reason in _owed_evals(manifest).items():
        if getattr(evals, name) is None:
            yield Problem(f"evals.{to_camel(name)}", f"is missing, and is needed because {reason}")
    claims = [("mtp", evals.mtp.acceptance_rate, evals.mtp.speedup)] if evals.mtp and evals.mtp.passed else []
    if speculation := evals.spec_decode or evals.eagle3:
        name = "specDecode" if evals.spec_decode else "eagle3"
        if {speculation.passed, speculation.passes} == {True, False}:
            yield Problem(f"evals.{name}", "has pass and passed, and they disagree")
        if speculation.passed or speculation.passes:
            claims.append((name, speculation.acceptance_rate, speculation.speedup))
    for name, *figures in claims:
        if None in figures:
            yield Problem(f"evals.{name}", "passes without a measured acceptanceRate and speedup")
    if (turn := evals.turn_detector) and turn.passed != (turn.f1 >= 0.85 and turn.mean_latency_ms <= 30):
        yield Problem("evals.turnDetector.passed", "should say whether f1 is 0.85 or more, within 30 ms")
    if emotion := evals.emotion_classifier:
        good = emotion.macro_f1_meld >= 0.35 and emotion.macro_f1_iemocap >= 0.6 and emotion.mean_latency_ms <= 30
        if emotion.passed != good:
            cause = "should say whether MELD is 0.35 or more and IEMOCAP 0.6 or more, within 30 ms"
            yield Problem("evals.emotionClassifier.passed", cause)


def _provenance(manifest: "ElizaManifest") -> Problems:
    if (provenance := manifest.provenance) and provenance.release_state == "base-v1":
        if provenance.finetuned:
            yield Problem("provenance.finetuned", "must be false in a base-v1 release")
        for role in SOURCED:
            if _ships(manifest, role) and not getattr(provenance.source_models, role):
                yield Problem(f"provenance.sourceModels.{role}", "is missing, and a base-v1 release names its sources")


def _candidate(manifest: "ElizaManifest") -> Problems:
    if "pass" not in (statuses := _statuses(manifest)).values():
        yield Problem("kernels.verifiedBackends", f"needs a pass for one of {', '.join(statuses)}")


def _release(manifest: "ElizaManifest") -> Problems:
    for backend, status in _statuses(manifest).items():
        if status != "pass":
            yield Problem(f"kernels.verifiedBackends.{backend}.status", f"is {status}, and a release needs pass")
    evals = manifest.evals
    gates = {"e2eLoopOk": evals.e2e_loop_ok, "thirtyTurnOk": evals.thirty_turn_ok}
    for name in ("text_eval", "voice_rtf", *_owed_evals(manifest)):
        if result := getattr(evals, name):
            gates[f"{to_camel(name)}.passed"] = result.passed
    yield from (Problem(f"evals.{gate}", "must be true in a release") for gate, passed in gates.items() if not passed)
    if manifest.mtp != "embedded-draft-head" and not manifest.files.mtp:
        yield Problem("files.mtp", "is empty, and a release ships its drafter")
    if re.search(r"^local-standin:|\b(?i:qwen)", manifest.lineage.text.base, re.ASCII):
        yield Problem("lineage.text.base", "may be neither a stand-in nor a Qwen model in a release")
    for role in ("asr", "vad") if manifest.default_eligible else ():
        if not _ships(manifest, role):
            yield Problem(f"files.{role}", "is empty, and a defaultEligible bundle needs it")
