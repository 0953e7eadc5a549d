"""Each rule of a manifest, its files, and its paths."""

import json

import pytest

from runtime_host.documents import DocumentError, check_bundle, read_bundle, record_verification
from support.documents import GONE, PATHS, changed, eliza, own_manifest, save, save_eliza

BACKENDS = "kernels.verifiedBackends"
CANDIDATE = {"provenance.releaseState": "base-v1-candidate"}
NO_DRAFTER = {"files.mtp": [], "lineage.drafter": GONE}
SMALLEST = {"tier": "2b", "id": "eliza-1-2b-x", "files.mtp.0.path": "mtp/drafter-2b.gguf"}
SKIPPED = {f"{BACKENDS}.{name}.status": "skipped" for name in ("metal", "vulkan", "cpu")}
RULES = [
    ({}, []),
    ({"id": "eliza-1-4bit"}, ["id"]),
    ({"ramBudgetMb.recommended": 63}, ["ramBudgetMb.recommended"]),
    ({"releaseChannel": "base-v1", "defaultEligible": True}, ["defaultEligible"]),
    ({"kernels.required": ["qjl"]}, ["kernels.required"]),
    ({"files.text.0.ctx": GONE}, ["files.text[0].ctx"]),
    ({"files.text.0.path": "text/a-64k.gguf"}, ["files.text[0].path"]),
    ({"files.vision": [], "lineage.vision": GONE}, ["files.vision"]),
    ({"evals.mtp": GONE}, ["evals.mtp"]),
    ({"mtp": "embedded-draft-head"}, ["files.mtp"]),
    ({"mtp": "embedded-draft-head"} | NO_DRAFTER, []),
    ({"files.mtp.0.path": "mtp/drafter-9b.gguf"}, ["files.mtp[0].path"]),
    ({"evals.mtp.speedup": None}, ["evals.mtp"]),
    ({"evals.mtp.speedup": None, "evals.mtp.passed": False} | CANDIDATE, []),
    ({"evals.specDecode.pass": False}, ["evals.specDecode"]),
    ({"evals.specDecode": {"pass": True}}, ["evals.specDecode"]),
    ({"evals.eagle3": {"pass": True}}, []),
    ({"evals.eagle3": {"pass": True}, "evals.specDecode": GONE}, ["evals.eagle3"]),
    ({"files.cache.0.path": "cache/other.bin"}, ["files.cache"]),
    ({"voice.cache.speakerPreset": "other.bin"}, ["voice.cache.speakerPreset"]),
    ({"lineage.wakeword": GONE, "lineage.drafter": GONE}, ["lineage.wakeword", "lineage.drafter"]),
    ({"files.imagegen": GONE}, ["files.imagegen"]),
    ({"evals.asrWer": GONE, "evals.vadLatencyMs": GONE}, ["evals.asrWer", "evals.vadLatencyMs"]),
    ({"evals.embedMteb": GONE, "files.embedding": [], "lineage.embedding": GONE}, []),
    ({"evals.expressive": GONE}, ["evals.expressive"]),
    ({"evals.expressive": GONE, "voice.capabilities": ["tts"]}, []),
    ({"evals.turnDetector.f1": 0.84}, ["evals.turnDetector.passed"]),
    ({"evals.turnDetector.passed": False} | CANDIDATE, ["evals.turnDetector.passed"]),
    ({"evals.emotionClassifier.meanLatencyMs": 31}, ["evals.emotionClassifier.passed"]),
    ({"evals.emotionClassifier.macroF1Iemocap": 0.59}, ["evals.emotionClassifier.passed"]),
    ({"tokenizer": {"family": "qwen", "vocabSize": 1}}, ["tokenizer.family", "tokenizer.vocabSize"]),
    ({"provenance.finetuned": True}, ["provenance.finetuned"]),
    ({"provenance.sourceModels.drafter": GONE}, ["provenance.sourceModels.drafter"]),
    ({"provenance.sourceModels": {}, "provenance.finetuned": True, "provenance.releaseState": "final"}, []),
    ({f"{BACKENDS}.rocm.status": "skipped"}, [f"{BACKENDS}.rocm.status"]),
    ({f"{BACKENDS}.rocm.status": "fail"} | SMALLEST, []),
    (SKIPPED | CANDIDATE, []),
    (SKIPPED | CANDIDATE | SMALLEST, [BACKENDS]),
    ({"evals.thirtyTurnOk": False, "evals.asrWer.passed": False}, ["evals.thirtyTurnOk", "evals.asrWer.passed"]),
    (NO_DRAFTER, ["files.mtp"]),
    (NO_DRAFTER | CANDIDATE, []),
    (NO_DRAFTER | {"provenance": GONE, "version": "1.0.0-rc.1"}, ["files.mtp"]),
    (NO_DRAFTER | {"provenance": GONE, "version": "1.0.0-1.weights-Staged"}, []),
    (NO_DRAFTER | {"version": "1.0.0-dev"}, ["files.mtp"]),
    (NO_DRAFTER | CANDIDATE | {"defaultEligible": True}, ["defaultEligible", "files.mtp"]),
    ({"lineage.text.base": "some/Qwen3-4B"}, ["lineage.text.base"]),
    ({"lineage.text.base": "local-standin:x"}, ["lineage.text.base"]),
    ({"lineage.text.base": "some/notqwen"}, []),
    ({"defaultEligible": True}, []),
    ({"defaultEligible": True, "files.vad": [], "lineage.vad": GONE}, ["defaultEligible", "files.vad"]),
    (
        {"kernels.recipeManifest.turbo4.blockLayoutVersion": "block_turbo4_0:v2"},
        ["kernels.recipeManifest.turbo4.blockLayoutVersion"],
    ),
]


def problems(check, file):
    try:
        check(file)
    except DocumentError as error:
        return error.problems
    return []


@pytest.mark.parametrize(("changes", "places"), RULES)
def test_the_rules_of_an_eliza_manifest(changes, places, tmp_path):
    file = save(tmp_path / "manifest.json", changed(eliza(), changes))
    assert [place for place, _ in problems(read_bundle, file)] == places


def test_a_layout_of_an_unknown_kernel_is_noted(tmp_path):
    manifest = own_manifest()
    recipes = manifest["kernels"]["recipeManifest"]
    recipes["other"] = recipes["turbo4"]
    [notice] = read_bundle(save(tmp_path / "manifest.json", manifest)).notices
    assert '"other"' in notice and "not checked" in notice


def test_rules_paths_and_hashes_are_all_listed_at_once(tmp_path):
    file = save_eliza(tmp_path, {"id": "other", "files.vad.0.path": "../vad.gguf"})
    (tmp_path / PATHS["asr"]).unlink()
    (tmp_path / PATHS["text"]).write_bytes(b"another")
    places = [place for place, _ in problems(check_bundle, file)]
    assert places == ["id", "files.vad[0].path", "files.asr[0].path", "files.text[0].sha256"]


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/x", "C:/x", "a\\x", "a\0", "out", "away/x"])
def test_a_path_that_leaves_the_bundle_is_refused_unread(path, tmp_path):
    (tmp_path / "x").write_text("outside")
    eliza_file = save_eliza(folder := tmp_path / "bundle", {"files.voice.0.path": path})
    (folder / "out").symlink_to(tmp_path / "x")
    (folder / "away").symlink_to(tmp_path)
    (folder / "config.json").write_text("{}")
    own_file = save(folder / "own.json", changed(own_manifest(), {"components.drafter.path": path}))
    for file, place in ((eliza_file, "files.voice[0].path"), (own_file, "components.drafter.path")):
        assert problems(check_bundle, file) == problems(read_bundle, file)
        [(where, cause)] = problems(check_bundle, file)
        assert where == place and ("leaves the bundle" in cause or "forward slashes" in cause)


@pytest.mark.parametrize("path", ["text", "x" * 5000, "loop"])
def test_a_path_to_no_file_is_reported(path, tmp_path):
    file = save_eliza(tmp_path, {"files.voice.0.path": path})
    (tmp_path / "loop").symlink_to("loop")
    assert [place for place, _ in problems(check_bundle, file)] == ["files.voice[0].path"]


def test_the_links_of_the_hub_cache_are_followed_to_its_own_blobs_only(tmp_path):
    file = save_eliza(snapshot := tmp_path / "models--some--bundle" / "snapshots" / "abc")
    (blobs := snapshot.parents[1] / "blobs").mkdir()
    for number, each in enumerate([file, *(snapshot / path for path in PATHS.values())]):
        each.symlink_to(each.rename(blobs / str(number)))
    assert check_bundle(file).texts[0].artifact.path == snapshot / PATHS["text"]
    (other := tmp_path / "models--other" / "blobs").mkdir(parents=True)
    (blobs / "1").symlink_to((blobs / "1").rename(other / "1"))
    assert [place for place, _ in problems(check_bundle, file)] == ["files.text[0].path"]


def test_a_file_that_would_be_loaded_must_be_listed(tmp_path):
    file = save(tmp_path / "manifest.json", changed(own_manifest(), {"components.drafter": GONE}))
    for name in ("config.json", "README.md", "lock.json"):
        (tmp_path / name).write_text("{}")
    assert problems(check_bundle, file) == []
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert problems(check_bundle, file) == [("components.text", "would load chat_template.jinja, which is not listed")]


@pytest.mark.parametrize(("make", "slot"), [(eliza, "cpu"), (own_manifest, "cpu_amx")])
def test_recording_a_verification_keeps_all_else(make, slot, tmp_path):
    manifest = changed(make(), {f"{BACKENDS}.{slot}.status": "skipped"})
    file = save(tmp_path / "manifest.json", manifest)
    file.chmod(0o640)
    assert record_verification(file, "cpu_amx", "pass", "1.0", "report.json", device="A CPU") == slot
    entry = {"status": "pass", "atCommit": "1.0", "report": "report.json", "device": "A CPU"}
    assert json.dumps(json.loads(file.read_bytes())) == json.dumps(changed(manifest, {f"{BACKENDS}.{slot}": entry}))
    assert read_bundle(file).status("cpu_amx").status == "pass"
    assert file.stat().st_mode & 0o777 == 0o640 and list(tmp_path.iterdir()) == [file]


def test_eliza_has_no_entry_for_other_backends(tmp_path):
    with pytest.raises(DocumentError, match="has no entry for litert"):
        record_verification(save(tmp_path / "manifest.json", eliza()), "litert", "skipped", "1.0", "none")
