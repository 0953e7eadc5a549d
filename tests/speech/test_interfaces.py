"""The published whisper-tiny through the official client, the command and Python."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jiwer
import numpy as np
import openai
import pytest

import runtime_host
from runtime_host.api.audio import MOST_UPLOAD_BYTES
from runtime_host.chat import RequestError
from runtime_host.kit.speech import save_tiny_whisper, warble
from support.openapi import needs_specification, problems
from support.servers import command, eventually, serving
from support.sounds import SPEECH, WHISPER, decoded, encoded, needs_speech, silence, spoken
from support.terminals import terminal

OPTIONS = "--backend", "cpu_amx", "--quantize", "q8_0"
MADE = {"model": "made", "file": encoded(warble(7)), "temperature": 0.5}
"""For a model of random weights, whose window is three seconds."""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return save_tiny_whisper(tmp_path_factory.mktemp("made"))


@pytest.fixture(scope="module")
def server(made):
    with serving(made, WHISPER, "--alias", f"made={made}", *OPTIONS) as server:
        yield server


@pytest.fixture(scope="module")
def create(server):
    return server.client.audio.transcriptions.create


def errors(wanted, found):
    return jiwer.wer(*(re.sub(r"[^a-z]+", " ", text.lower()).replace("mr ", "mister ") for text in (wanted, found)))


@needs_speech
def test_each_recording_is_heard_whatever_its_rate_and_channels(create):
    def transcribe(file):
        return create(model=WHISPER, file=file, response_format="verbose_json")

    with ThreadPoolExecutor(4) as pool:
        for (file, text), found in zip(spoken().items(), pool.map(transcribe, spoken()), strict=True):
            assert errors(text, found.text) == 0 and found.language == "english"
            assert found.duration == len(decoded(file.read_bytes())) / 16000


@needs_speech
@pytest.mark.parametrize("kind", [("ipod", "aac"), ("webm", "libopus")])
def test_the_content_decides_the_format_and_not_the_name(create, kind):
    upload = encoded(decoded((file := SPEECH / "librivox-0880.wav").read_bytes()), *kind)
    assert errors(spoken()[file], create(model=WHISPER, file=("upload.wav", upload)).text) == 0


@needs_speech
def test_every_sentence_of_a_long_recording_is_at_its_true_time(create):
    parts, texts = [], list(spoken().values())
    for file in spoken():
        parts += [decoded(file.read_bytes()), silence(5)]
    edges = np.cumsum([0, *map(len, parts)]) / 16000
    found = create(model=WHISPER, file=encoded(np.concatenate(parts)), response_format="verbose_json")
    assert errors(" ".join(texts), found.text) < 0.03
    for text, start, end in zip(texts, edges[:-1:2], edges[1::2], strict=True):
        within = [each.text for each in found.segments if start - 1 < each.start < each.end < end + 1]
        assert errors(text, "".join(within)) < 0.1


@needs_speech
def test_a_prompt_sets_the_spelling(create):
    asked = {"model": WHISPER, "file": SPEECH / "librivox-0870.wav"}
    assert "Jon Dashwood" in create(**asked, prompt="Mr. Jon Dashwood, and Jon Dashwood's wife.").text


def test_silence_and_sounds_that_are_not_speech_give_no_text(create):
    click = np.r_[silence(2), warble(0.02), silence(40)]
    for samples in (silence(0.01), silence(70), click):
        assert create(model=WHISPER, file=encoded(samples)).text == ""


def test_the_formats_and_the_stream_tell_the_same(create):
    verbose = create(**MADE, response_format="verbose_json", timestamp_granularities=["segment"])
    assert len({segment.seek for segment in verbose.segments}) > 1
    assert verbose.text == create(**MADE).text == create(**MADE, response_format="text")[:-1]
    for style in ("json", "srt", "vtt"):
        whole = verbose.text if style == "json" else create(**MADE, response_format=style)
        *deltas, done = create(**MADE, response_format=style, stream=True)
        assert "".join(each.delta for each in deltas) == done.text == whole
        assert style == "json" or whole.count(" --> ") == len(verbose.segments)


def test_each_setting_reaches_the_model(server, create):
    settings = [{"language": "en"}, {"language": "de"}, {"language": "en", "prompt": "Hi"}]
    settings += [{"language": "en", "extra_body": body} for body in ({"seed": 1}, {"condition_on_previous_text": True})]
    texts = [create(**MADE, **each).text for each in settings]
    texts.append(server.client.audio.translations.create(**MADE, extra_body={"language": "en"}).text)
    assert len(set(texts)) == len(texts)
    assert create(**MADE, language="en", extra_body={"priority": -5}).text == texts[0]


def test_other_servers_fields_are_honoured_under_our_names(server, create):
    def text(**fields):
        return create(**MADE, extra_body=fields).text

    translation = server.client.audio.translations.create(**MADE).text
    assert text(translate=True) == text(task="translate") == text(to_language="en") == translation != text()
    assert text(no_context=False) == text(condition_on_previous_text=True) != text()
    assert text(initial_prompt="12") == text(prompt="12") != text()
    usual = {"top_p": 1.0, "beam_size": -1, "offset_t": 0, "diarize": "False", "temperature_inc": 0.2}
    assert text(language="auto", priority="background", **usual) == text()
    *_, done = create(**MADE, stream=True, extra_body={"stream_include_usage": True})
    assert done.to_dict(warnings=False)["usage"]["seconds"] == 7


@needs_speech
def test_an_inverted_channel_and_a_long_prompt_do_not_lose_the_speech(create):
    speech = decoded((file := SPEECH / "librivox-0870.wav").read_bytes())
    inverted = encoded(np.column_stack([speech, -speech]), layout="stereo")
    assert errors(spoken()[file], create(model=WHISPER, file=inverted, language="auto").text) == 0
    prompt = " ".join(f"On day {n} it rained." for n in range(60)) + " Mr. Jon Dashwood, and Jon Dashwood's wife."
    assert "Jon Dashwood" in create(model=WHISPER, file=file, prompt=prompt).text


@needs_specification
def test_replies_match_the_specification(server):
    audio = server.client.audio.with_raw_response
    for name, route in (("Transcription", audio.transcriptions), ("Translation", audio.translations)):
        for shape, style in (("Json", "json"), ("VerboseJson", "verbose_json")):
            body = json.loads(route.create(**MADE, response_format=style).content)
            assert problems(f"Create{name}Response{shape}", body) == []
    for event in server.client.audio.transcriptions.create(**MADE, stream=True):
        assert problems("CreateTranscriptionResponseStreamEvent", event.to_dict()) == []


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"file": b"not audio"}, "file", "cannot be decoded"),
        ({"language": "xx"}, "language", "It has: en, de"),
        ({"temperature": 2}, "temperature", "less than or equal to 1"),
        ({"response_format": "diarized_json"}, "response_format", "verbose_json"),
        ({"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities", "can only be segment"),
        ({"include": ["logprobs"]}, "include", "does not support include"),
        ({"extra_body": {"beam_size": 5}}, "beam_size", "can only be 1"),
        ({"extra_body": {"offset_t": 3000}}, "offset_t", "can only be 0"),
        ({"extra_body": {"diarize": True}}, "diarize", "can only be false"),
        ({"extra_body": {"no_speech_thold": 0.3}}, "no_speech_thold", "can only be 0.6"),
        ({"extra_body": {"temperature_inc": 0.4}}, "temperature_inc", "can only be 0 or 0.2"),
        ({"extra_body": {"to_language": "de"}}, "to_language", "can only be en"),
        ({"extra_body": {"vllm_xargs": {"a": 1}}}, "vllm_xargs", "does not support vllm_xargs"),
        ({"extra_body": {"translate": False, "task": "translate"}}, "task", "contradicts translate"),
        ({"extra_body": {"track": 1}}, "track", "1 audio track"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_stream(create, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        create(**MADE | fields, stream=True)
    assert refusal.value.param == param


def test_a_body_that_is_no_upload_is_refused(server):
    path, form = "/v1/audio/transcriptions", {"content-type": "multipart/form-data; boundary=x"}
    field = b'--x\r\ncontent-disposition: form-data; name="file"\r\n\r\nspeech.wav\r\n--x--\r\n'
    for body, headers in (({"file": "speech.wav"}, {}), (field, form), (b"nonsense", form), (field[:30], form)):
        assert server.call(path, body, headers)[0] == 400
    assert server.call(path, b"", form | {"content-length": str(MOST_UPLOAD_BYTES + 1)})[0] == 413
    with pytest.raises(openai.BadRequestError, match="transcribes speech"):
        server.client.chat.completions.create(model="made", messages=[{"role": "user", "content": "hi"}])


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_ends_the_work(server, create, stream):
    asked = MADE | {"file": encoded(np.tile(warble(10), 120)), "extra_headers": {"x-request-id": f"left-{stream}"}}
    if stream:
        with create(**asked | {"model": WHISPER}, stream=True):
            pass
    else:
        with pytest.raises(openai.APITimeoutError):
            create(**asked | {"model": WHISPER}, timeout=1)
    line = eventually(lambda: re.search(rf'.*"left-{stream}".*\n', server.log))[0]
    assert json.loads(line)["audio_seconds"] < 1200


def test_the_command_and_python_write_what_the_server_does(create, made, tmp_path):
    (file := tmp_path / "a b.wav").write_bytes(MADE["file"])
    with terminal("transcribe", made, file, *OPTIONS, "--temperature", 0.5, "-o", tmp_path / "a.SRT") as screen:
        screen.expect("Transcribing")
        assert screen.process.wait() == 0
    assert (tmp_path / "a.SRT").read_bytes().decode() == create(**MADE, response_format="srt")
    with runtime_host.load(made, backend="cpu_amx", quantize="q8_0") as model:
        segments, progress, wanted = [], [], create(**MADE).text
        whole = model.transcribe(file, segments.append, lambda *both: progress.append(both), temperature=0.5)
        assert (whole.text, tuple(segments), progress[-1]) == (wanted, whole.segments, (7, 7))
        for audio in (MADE["file"], warble(7), warble(7) / 2**15):
            assert model.transcribe(audio, temperature=0.5) == whole
        for audio in (np.zeros((2, 9)), warble(1) * 1.0, 5):
            with pytest.raises(RequestError):
                model.transcribe(audio)


def test_the_command_never_writes_over_the_recording(made, tmp_path):
    (file := tmp_path / "a.wav").write_bytes(MADE["file"])
    assert "would replace the recording" in command("transcribe", made, file, "-o", file).stderr
    assert file.read_bytes() == MADE["file"]
