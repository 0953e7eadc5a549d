"""Whisper's folders as trainers write them."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import runtime_host
from runtime_host.executor import open_engine
from runtime_host.executor.dictation import Rules
from runtime_host.kit.speech import hear, save_tiny_whisper, warble
from runtime_host.kit.subject import Driver
from runtime_host.models.whisper import load_whisper
from runtime_host.models.whisper_tokens import read_controls
from runtime_host.routing import resolve
from runtime_host.spec import Artifact, LoadError, Options, Window
from runtime_host.verify.reference import ReferenceDevice
from support.sounds import SPEECH, WHISPER, decoded, needs_speech

GENERATION = "generation_config.json"
NEWER_FIELDS = dict.fromkeys(["is_multilingual", "lang_to_id", "task_to_id", "no_timestamps_token_id"], ...)
STOCK_FORCED = [[1, 50259], [2, 50359], [3, 50363]]


def edit(file, changes):
    """A value of ... removes its field."""
    fields = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({name: value for name, value in fields.items() if value is not ...}))


@pytest.fixture
def published(tmp_path):
    return shutil.copytree(resolve(WHISPER).path, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def meaning(folder):
    controls = read_controls(folder)
    ids = controls.model_dump(exclude={"prev_sot_token_id", "language", "forced_decoder_ids"})
    return ids, controls.previous, controls.default_language


@pytest.mark.parametrize(
    "changes",
    [
        {"eos_token_id": [50257]},
        {"prev_sot_token_id": ...},
        {"max_initial_timestamp_index": None, "forced_decoder_ids": None, "language": None},
        {"is_multilingual": ..., "decoder_start_token_id": ...},
        NEWER_FIELDS | {"prev_sot_token_id": ..., "forced_decoder_ids": STOCK_FORCED},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_generation_config_of_any_age_means_the_same(published, changes):
    wanted = meaning(published)
    edit(published / GENERATION, changes)
    assert meaning(published) == wanted


def test_with_no_generation_config_the_tokenizer_gives_the_ids(published):
    wanted = meaning(published)
    for name in GENERATION, "tokenizer.json":
        (published / name).unlink()
        assert meaning(published) == wanted
    (published / "added_tokens.json").unlink()
    with pytest.raises(LoadError, match="and the tokenizer: no_timestamps_token_id"):
        read_controls(published)


@pytest.mark.parametrize(
    ("changes", "language"),
    [
        ({"language": "german", "task": "transcribe"}, "german"),
        ({"forced_decoder_ids": [[1, 50261], [2, 50359], [3, 50363]]}, "de"),
        ({"forced_decoder_ids": STOCK_FORCED}, "en"),
        (NEWER_FIELDS | {"forced_decoder_ids": [[1, 50261]]}, "de"),
    ],
)
def test_the_language_that_a_model_was_tuned_for_is_its_default(published, changes, language):
    edit(published / GENERATION, changes)
    assert read_controls(published).default_language == language


def test_tokens_that_a_trainer_added_are_text_and_not_timestamps(published):
    controls = read_controls(published)
    rules, logits = Rules(controls, 51867, 448), np.zeros(51867, np.float32)
    logits[51866], zero = 30, controls.first_timestamp
    assert rules.choose(logits, [], 0, 0)[0] == zero and rules.choose(logits, [zero], 0, 0)[0] == 51866
    assert [each[:3] for each in rules.phrases([zero, 51866, zero + 5])] == [(0, 1600, [51866])]


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("model.decoder.embed_tokens", "proj_out"),
        lambda name: name.removeprefix("model."),
        lambda name: f"module._orig_mod.{name}",
    ],
    ids=["only the head", "no head", "compiled"],
)
def test_tensors_under_a_trainers_names_give_the_same_result(tmp_path, rename):
    def heard():
        with closing(open_engine(ReferenceDevice(), Artifact(tmp_path), Options(max_lanes=1))) as engine:
            return hear(Driver(engine), {1: Window(warble(1))})[1]

    file = save_tiny_whisper(tmp_path) / "model.safetensors"
    wanted = heard()
    save_file({rename(name): tensor.copy() for name, tensor in load_file(file).items()}, file)
    assert heard() == wanted


def test_an_id_outside_the_vocabulary_is_refused(tmp_path):
    edit(save_tiny_whisper(tmp_path) / GENERATION, {"suppress_tokens": [9999]})
    with pytest.raises(LoadError, match="id 9999"):
        load_whisper(tmp_path)


@needs_speech
def test_a_folder_that_transformers_saves_gives_its_transcript(tmp_path):
    source, samples = resolve(WHISPER).path, decoded((SPEECH / "librivox-0880.wav").read_bytes())
    model, processor = WhisperForConditionalGeneration.from_pretrained(source), WhisperProcessor.from_pretrained(source)
    config = model.generation_config
    config.language, config.task, config.forced_decoder_ids = "french", "transcribe", None
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    edit(tmp_path / GENERATION, {"eos_token_id": [50257], "prev_sot_token_id": ...})
    features = processor(samples / 2**15, sampling_rate=16000, return_tensors="pt").input_features
    wanted = processor.decode(model.generate(features, return_timestamps=True)[0], skip_special_tokens=True)
    with runtime_host.load(tmp_path, backend="cpu_amx") as loaded:
        transcript = loaded.transcribe(samples, fallback=False)
    assert (transcript.language, transcript.text) == ("fr", wanted.strip())
