"""The loop over a recording's windows, with a model that hears each tone as a word."""

import asyncio
import io
import tracemalloc
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from runtime_host.chat import RequestError
from runtime_host.chat.transcription import Speech, Transcription
from runtime_host.chat.transcripts import Segment, Transcript
from runtime_host.chat.vocabulary import Vocabulary
from runtime_host.kit.tiny import byte_tokenizer
from runtime_host.spec import EngineInfo, Heard, Hearing, Phrase
from support.sounds import encoded, silence, tone

VOCABULARY = Vocabulary(byte_tokenizer(["<|endoftext|>"]))
HEARING = Hearing(30 * 16000, 40, ("en", "de"), True)


def phrase(start, end, text):
    words = VOCABULARY.encode(text)
    return Phrase(start, end, words, [300, *words, 301])


def word(seconds, hertz=440):
    """A tone that swells as syllables do."""
    samples = tone(seconds, hertz=hertz)
    return (samples * (0.6 + 0.4 * np.cos(np.arange(len(samples)) * (8 * np.pi / 16000)))).astype(np.int16)


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, seconds * 16000).astype(np.int16)


def tones(window):
    """A phrase for each tone, which names its pitch. One that reaches the end of a full window is cut off."""
    blocks, phrases, at = np.add.reduceat(abs(window.samples), range(0, len(window.samples), 320), dtype=int), [], 0
    for loud, run in groupby(blocks > 320 * 700):
        start, at = at, at + len([*run]) * 320
        if loud:
            sound = window.samples[start:at]
            hertz = round(abs(np.fft.rfft(sound)).argmax() * 16000 / len(sound), -2)
            phrases.append(phrase(start, at if at < HEARING.window else None, f" {hertz:.0f}"))
    return Heard("de", phrases, -0.2, 0.01)


def transcribe(samples, listen=tones, hearing=HEARING, **settings):
    asked = []

    async def run(hook, window, priority, first):
        asked.append(window._replace(samples=len(window.samples)))
        return listen(window)

    async def whole():
        return await (await Transcription.start(model, io.BytesIO(file), Speech.parse(settings))).whole()

    info = EngineInfo("", {"transcription": True}, 400, 82, 1, 1, 1, 0, hearing=hearing)
    model = SimpleNamespace(info=info, vocabulary=VOCABULARY, worker=SimpleNamespace(run=run, check_room=abs))
    file = samples if isinstance(samples, bytes) else encoded(samples)
    return asyncio.run(whole()), asked


def recording(seconds, spans):
    samples = silence(seconds)
    for number, (start, end) in enumerate(spans, 1):
        samples[start * 16000 : end * 16000] = word(end - start, hertz=100 * number)
    return samples


SPANS = [(0, 4), (9, 12), (27, 34), (36, 40), (140, 150), (151, 152)]


@pytest.mark.parametrize("most", [None, 1], ids=["whole windows", "an early end token"])
@pytest.mark.parametrize("noise", [0, 100])
def test_every_phrase_comes_once_at_its_true_time(most, noise):
    def listen(window):
        return (heard := tones(window))._replace(phrases=heard.phrases[:most])

    transcript, asked = transcribe(recording(160, SPANS) + hiss(160, noise), listen)
    assert transcript.text == "100 200 300 400 500 600"
    np.testing.assert_allclose([(each.start, each.end) for each in transcript.segments], SPANS, atol=0.03)
    assert (transcript.duration, transcript.language) == (160, "de")
    assert [window.language for window in asked] == [None, *["de"] * (len(asked) - 1)]


def test_a_window_ends_in_its_longest_late_pause_or_else_at_its_last_timestamp():
    transcript, asked = transcribe(recording(70, [(0, 21), (22, 24), (26, 33), (34, 60)]))
    assert (transcript.text, asked[0].samples / 16000) == ("100 200 300 400", pytest.approx(24.2, abs=0.03))
    assert [each.seek / 100 for each in transcript.segments] == pytest.approx([0, 0, 25.8, 33], abs=0.03)


def test_a_phrase_longer_than_a_window_is_kept():
    transcript, _ = transcribe(recording(50, [(0, 50)]))
    assert [(each.start, each.end) for each in transcript.segments] == [(0, 30), (30, 50)]


@pytest.mark.parametrize(
    "samples",
    [silence(100), silence(1) + 900, silence(0.001), hiss(3, 1), hiss(70, 3000), tone(9, hertz=60) + hiss(9, 20)],
)
def test_silence_hiss_and_hum_never_reach_the_model(samples):
    transcript, asked = transcribe(samples)
    assert (transcript.text, transcript.segments, asked) == ("", (), [])
    assert transcript.duration == len(samples) / 16000


def test_hiss_before_a_cut_does_not_date_the_speech():
    assert transcribe(np.r_[hiss(20, 300), recording(4, [(0, 2)])])[1][0].samples < 4.3 * 16000


def test_a_quiet_sound_is_heard_under_a_loud_hum():
    assert transcribe(word(5, 1000) // 100 + tone(5, hertz=60))[1]


def test_a_phrase_far_from_any_sound_is_dropped():
    heard = Heard("en", [phrase(0, 40000, " Yes."), phrase(160000, 200000, " Thank you.")], -0.3, 0.1)
    assert [each[2:5] for each in transcribe(recording(20, [(0, 2)]), lambda window: heard)[0].segments] == [
        (0, 2, " Yes.")
    ]


@pytest.mark.parametrize(
    ("spans", "logprob", "no_speech", "text"),
    [([(0, 5)], -0.5, 0.9, ""), ([(0, 1)], -0.5, 0.9, "you"), ([(0, 1)], -1.5, 0.9, ""), ([(0, 5)], -0.5, 0.1, "you")],
)
def test_no_speech_is_believed_if_the_text_is_unsure_or_the_sound_is_steady(spans, logprob, no_speech, text):
    heard = Heard("en", [phrase(0, 80000, " you")], logprob, no_speech)
    assert transcribe(recording(5, spans), lambda window: heard)[0].text == text


def test_a_bad_window_is_tried_again_warmer_and_the_same_every_time():
    def listen(window):
        text, logprob = {0: (" la" * 40, -0.1), 0.2: (" unsure", -1.4)}.get(window.temperature, (" good", -0.5))
        return Heard("en", [phrase(0, 16000, text)], logprob, 0.1)

    (transcript, asked), other = transcribe(word(1), listen), transcribe(word(1), listen, seed=1)[1]
    assert (transcript.text, transcript.segments[0].temperature) == ("good", 0.4)
    assert asked == transcribe(word(1), listen)[1]
    assert len({window.sampling_seed for window in asked + other}) == 6
    assert transcribe(word(1), listen, fallback=False)[0].segments[0].compression_ratio > 2.4
    assert transcribe(word(1), listen, temperature=0.2)[0].text == "unsure"


def test_when_every_try_is_bad_the_likeliest_that_does_not_repeat_is_kept():
    def listen(window):
        text = f" {window.temperature}" if window.temperature else " la" * 40
        return Heard("en", [phrase(0, 16000, text)], -1.1 - abs(window.temperature - 0.6) * bool(window.temperature), 0)

    assert transcribe(word(1), listen)[0].text == "0.6"


def test_the_prompt_leads_every_window_and_the_latest_text_fills_the_rest():
    samples, prompt = recording(120, [(at, at + 4) for at in range(0, 120, 5)]), VOCABULARY.encode(" Zoë")
    transcript, asked = transcribe(samples, prompt="Zoë", condition_on_previous_text=True)
    assert asked[0].prompt == prompt and {len(window.prompt) for window in asked[2:]} == {HEARING.prompt}
    before = [
        token for each in transcript.segments if each.seek < transcript.segments[-1].seek for token in each.tokens
    ]
    assert asked[-1].prompt == prompt + before[len(prompt) - HEARING.prompt :]
    assert all(each.prompt == prompt for each in transcribe(samples, prompt="Zoë")[1])


@pytest.mark.parametrize("language", ["de", "DE", "de-AT", "de_DE.UTF-8", "<|de|>", "German", "German (Austria)"])
def test_a_language_may_be_named_in_several_ways(language):
    assert transcribe(word(1), language=language)[1][0].language == "de"


@pytest.mark.parametrize("language", ["auto", "Auto", "auto-detect", "und"])
def test_auto_detects_the_language_even_where_the_model_has_a_default(language):
    tuned = HEARING._replace(default_language="english")
    transcript, asked = transcribe(word(1), hearing=tuned, language=language)
    assert (asked[0].language, transcript.language) == (None, "de")
    assert transcribe(word(1), hearing=tuned)[1][0].language == "en"


def test_a_long_prompt_keeps_its_end():
    prompt = "a" * 360 + " and then Zoë"
    assert transcribe(word(1), prompt=prompt)[1][0].prompt == VOCABULARY.encode(prompt)[-HEARING.prompt :]


def test_a_seed_of_minus_one_is_fresh_each_time():
    def seeds(seed):
        return {transcribe(word(1), seed=seed)[1][0].sampling_seed for _ in range(2)}

    assert (len(seeds(-1)), len(seeds(1))) == (2, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"language": "fr"}, "It has: en, de"),
        ({"prompt": "a<|endoftext|>"}, "control token"),
        ({"temperature": 1.5}, "temperature"),
        ({"beam_size": 5}, "beam_size"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(settings, message):
    with pytest.raises(RequestError, match=message):
        transcribe(word(1), **settings)


def test_memory_does_not_grow_with_the_length():
    def peak(minutes):
        file = encoded(np.tile(word(1), 60 * minutes))
        tracemalloc.start()
        try:
            assert transcribe(file, lambda window: Heard("en", [], -0.1, 0))[0].duration == 60 * minutes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) < peak(2) + 4e6


def test_subtitles_survive_any_text():
    segments = [
        Segment(0, 0, 0.5, 59.9996, " a --> <b>\n\nc", (), 0, 0, 0, 0),
        Segment(1, 0, 3661, 3662.25, " d", *[0] * 5),
    ]
    transcript = Transcript(segments, "en", 4000, False)
    assert transcript.written("srt") == (
        "1\n00:00:00,500 --> 00:01:00,000\na -> <b> c\n\n2\n01:01:01,000 --> 01:01:02,250\nd\n\n"
    )
    assert transcript.written("vtt") == (
        "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\na --&gt; &lt;b&gt; c\n\n01:01:01.000 --> 01:01:02.250\nd\n\n"
    )
