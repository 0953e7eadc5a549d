"""The model and its Engine, against transformers."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.generation import WhisperTimeStampLogitsProcessor

from runtime_host.executor import open_engine
from runtime_host.executor.transcriber import Listener
from runtime_host.kit.speech import hear, save_tiny_whisper, warble
from runtime_host.kit.subject import Driver
from runtime_host.models.whisper import load_whisper
from runtime_host.routing import resolve
from runtime_host.spec import Artifact, HostError, LoadError, Options, Window
from runtime_host_cpu_amx.device import CpuDevice
from support.sounds import SPEECH, WHISPER, decoded, needs_speech

WINDOWS = [
    Window(warble(3)),
    Window(warble(1.234, 1), "de", translate=True),
    Window(warble(0.01, 2), prompt=range(10, 33)),
    Window(warble(2.99, 3), "en", prompt=[5, 280]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def oracle(folder):
    return WhisperForConditionalGeneration.from_pretrained(folder).requires_grad_(False)


def opened(folder, threads=2, **options):
    return closing(open_engine(CpuDevice(threads), Artifact(folder), Options(**options)))


def features(oracle, samples):
    extract = WhisperFeatureExtractor(chunk_length=oracle.config.max_source_positions // 50)
    return extract(samples / 2**15, sampling_rate=16000, return_tensors="pt").input_features


def logits(oracle, samples, tokens):
    return oracle(features(oracle, samples), decoder_input_ids=torch.tensor([tokens])).logits[0]


def assert_logits(device, folder, oracle, samples, tokens, tolerance):
    listener = Listener(device, load_whisper(folder), 2, 64)
    listener.hear(1, samples)
    found = [listener.logits({1: (0, tokens[:3])})]
    found += [listener.logits({1: (at, tokens[at : at + 1])}) for at in range(3, len(tokens))]
    np.testing.assert_allclose(np.concatenate(found), logits(oracle, samples, tokens)[2:], atol=tolerance)


@pytest.mark.parametrize("device", ["reference", "cpu_amx-portable"], indirect=True)
def test_logits_match(device, folder, oracle):
    assert_logits(device, folder, oracle, warble(2.2), list(range(250, 290)), 2e-4)


@pytest.mark.parametrize("window", WINDOWS)
def test_every_token_and_figure_is_what_transformers_rules_give(folder, oracle, window):
    with opened(folder) as engine:
        heard = hear(Driver(engine), {1: window})[1]
    config = oracle.generation_config
    start, tags = config.decoder_start_token_id, config.lang_to_id
    detected = max(tags, key=lambda tag: logits(oracle, window.samples, [start])[0, tags[tag]])
    assert heard.language == (window.language or detected.strip("<|>"))
    before = [config.prev_sot_token_id, *window.prompt] if window.prompt else []
    task = config.task_to_id["translate" if window.translate else "transcribe"]
    prompt = [*before, start, tags[f"<|{heard.language}|>"], task]
    tokens = [*prompt, *(token for phrase in heard.phrases for token in phrase.tokens), config.eos_token_id]
    tokens = tokens[: oracle.config.max_target_positions + 1]
    rows, rules = logits(oracle, window.samples, tokens[:-1]), WhisperTimeStampLogitsProcessor(config, len(prompt))
    no_speech = rows[len(before)].softmax(0)[config.no_timestamps_token_id - 1]
    rows[:, config.suppress_tokens] = rows[:, start : config.no_timestamps_token_id] = -torch.inf
    scores = [rules(torch.tensor([tokens[:at]]), rows[at - 1 : at]) for at in range(len(prompt), len(tokens))]
    logprobs, best = torch.cat(scores).log_softmax(1).max(1)
    assert best.tolist() == tokens[len(prompt) :]
    np.testing.assert_allclose((heard.avg_logprob, heard.no_speech_prob), (logprobs.mean(), no_speech), rtol=1e-3)
    for phrase in heard.phrases:
        assert phrase.start == (phrase.tokens[0] - config.no_timestamps_token_id - 1) * 320
        assert phrase.words == [token for token in phrase.tokens if token < config.eos_token_id]


@pytest.mark.parametrize("options", [{}, {"quantize": "q8_0", "kv_cache": "bf16"}])
def test_the_bits_are_the_same_in_any_batch_and_on_any_threads(folder, options):
    warm = [window._replace(temperature=0.8, sampling_seed=seed) for window in WINDOWS for seed in (1, 2)]
    windows = dict(enumerate([*WINDOWS, *warm, *[WINDOWS[2]._replace(language="en")] * 12]))
    with opened(folder, 3, max_lanes=16, **options) as wide, opened(folder, 1, max_lanes=1, **options) as narrow:
        together = hear(Driver(wide), windows)
        assert together == hear(Driver(narrow), windows)
    assert together[4] != together[5]


def test_a_cancelled_window_frees_its_lane_and_another_try_is_not_encoded_again(folder, monkeypatch):
    encoded, encode = [], Listener.hear
    monkeypatch.setattr(Listener, "hear", lambda *given: encoded.append(encode(*given)))
    with opened(folder, max_lanes=1) as engine:
        first = hear(driver := Driver(engine), {1: WINDOWS[0]})[1]
        monkeypatch.setattr("runtime_host.executor.transcriber.STEPS", 1)
        engine.transcribe(2, WINDOWS[1])
        driver.tick(errands=[2])
        driver.tick(cancels=[2])
        assert hear(driver, {3: WINDOWS[0]._replace(temperature=1), 4: WINDOWS[0]})[4] == first
    assert len(encoded) == 3


def test_a_bad_window_is_refused(folder):
    with opened(folder) as engine:
        for fields in (
            {"samples": warble(3.1)},
            {"samples": np.zeros(9, np.float32)},
            {"language": "fr"},
            {"prompt": [1] * 24},
            {"prompt": [10**6]},
            {"temperature": np.nan},
        ):
            with pytest.raises(HostError, match="The window needs"):
                engine.transcribe(1, WINDOWS[0]._replace(**fields))


def test_a_model_for_english_alone_has_no_language_or_task_in_its_prompt(folder, oracle, tmp_path):
    file = shutil.copytree(folder, tmp_path / "en") / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"is_multilingual": False}))
    with opened(file.parent) as engine:
        heard = hear(Driver(engine), {1: WINDOWS[0]})[1]
        assert (heard.language, *engine.describe().hearing[2:4]) == ("en", ("en",), False)
    config = oracle.generation_config
    row = logits(oracle, WINDOWS[0].samples, [config.decoder_start_token_id])[0, config.no_timestamps_token_id + 1 :]
    assert heard.phrases[0].start == row[:51].argmax() * 320


@pytest.mark.parametrize(("options", "message"), [({"context": 9}, "--context"), ({"max_lanes": 10**9}, "--max-lanes")])
def test_options_that_it_cannot_honour_are_refused(folder, options, message):
    with pytest.raises(LoadError, match=message):
        opened(folder, **options)


@pytest.fixture(scope="module")
def published():
    folder = resolve(WHISPER).path
    return folder, WhisperForConditionalGeneration.from_pretrained(folder).requires_grad_(False)


def test_the_published_models_logits_match(published):
    with closing(CpuDevice(2)) as device:
        assert_logits(device, *published, warble(29), [50258, 50259, 50359, 50364, 400, 370], 5e-3)


@needs_speech
def test_the_published_models_tokens_match(published):
    (folder, oracle), samples = published, decoded((SPEECH / "jfk.flac").read_bytes())
    with opened(folder) as engine:
        heard = hear(Driver(engine), {1: Window(samples)})[1]
    wanted = oracle.generate(features(oracle, samples), return_timestamps=True, force_unique_generate_call=True)
    assert [token for phrase in heard.phrases for token in phrase.tokens] == wanted[0, 3:-1].tolist()
