"""Audio as phones and recorders write it gives the samples of a clean file."""

import io
import struct
from types import SimpleNamespace

import av
import numpy as np
import pytest

from runtime_host.chat import RequestError
from runtime_host.chat.audio import Recording
from support.sounds import decoded

TIME = np.arange(4 * 16000) / 16000
NOTHING, NOISE = np.zeros_like(TIME), np.random.default_rng(0).normal(0, 1, len(TIME))


def voice(hertz, start, end):
    """A chirp in syllables."""
    syllables = np.sin(TIME * 4 * np.pi).clip(0) * (start <= TIME) * (end > TIME)
    return 0.2 * np.sin(2 * np.pi * hertz * TIME * (1 + TIME / 8)) * syllables


VOICE = voice(300, 0, 4)


def written(*tracks, container="wav", codec="pcm_s16le", rate=16000, piped=False, cover=False, **options):
    """Each track is a list of channels. A writer to a pipe cannot go back to mend its header."""
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write) if piped else file, "w", container, options=options) as output:
        layouts = [{1: "mono", 2: "stereo", 4: "4.0", 6: "5.1"}[len(track)] for track in tracks]
        streams = [output.add_stream(codec, rate, layout=layout, bit_rate=128_000) for layout in layouts]
        if cover:
            picture = output.add_stream("mjpeg", 1, width=64, height=64, pix_fmt="yuvj420p")
            picture.disposition = av.stream.Disposition.attached_pic
            output.mux([*picture.encode(av.VideoFrame(64, 64, "yuvj420p")), *picture.encode()])
        for track, stream, layout in zip(tracks, streams, layouts, strict=True):
            frame = av.AudioFrame.from_ndarray(np.column_stack(track).astype(np.float32).reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = 16000, 0
            output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def assert_heard(samples, wanted=VOICE):
    """At any polarity, and after a codec's delay, but at a level that is neither faint nor clipped."""
    assert len(samples) == pytest.approx(len(wanted), abs=2400) and 900 < abs(samples.astype(int)).max() <= 2**15
    size, samples = 2 * len(wanted), samples.astype(float)
    overlap = abs(np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(wanted, size).conj())).max()
    assert overlap / np.linalg.norm(samples) / np.linalg.norm(wanted) > 0.98


@pytest.mark.parametrize(
    "channels",
    [
        pytest.param([VOICE, -VOICE], id="inverted"),
        pytest.param([VOICE + NOISE / 500, -0.8 * VOICE], id="nearly inverted"),
        pytest.param([VOICE, np.where(TIME < 2, VOICE, -VOICE)], id="inverted halfway"),
        pytest.param([NOTHING, VOICE], id="dead"),
        pytest.param([NOTHING + 0.99, VOICE], id="stuck"),
        pytest.param([NOISE / 4, VOICE], id="hiss"),
        pytest.param([np.sin(TIME * 377) / 2, VOICE / 10], id="hum"),
        pytest.param([VOICE + NOISE / 10, VOICE], id="noisy copy"),
        pytest.param([NOISE / 50, NOISE / 50, VOICE, NOTHING, NOTHING, NOTHING], id="centre"),
        pytest.param([NOTHING, NOTHING, NOTHING, VOICE, NOTHING, NOTHING], id="fourth microphone"),
        pytest.param([VOICE / 4 + 0.7], id="offset"),
        pytest.param([VOICE / 300], id="quiet"),
    ],
)
def test_a_faulty_channel_or_level_does_not_spoil_the_sound(channels):
    assert_heard(decoded(written(channels)))


def test_both_speakers_of_a_call_are_kept():
    near, far = voice(300, 0, 2), voice(700, 2, 4) / 2
    assert_heard(decoded(written([near, far + NOISE / 1000])), near + far)


@pytest.mark.parametrize("gain", [1e-4, 40, 2**15])
def test_floats_may_have_any_scale(gain):
    assert_heard(decoded(written([np.where(TIME == 1, np.nan, VOICE * gain)], codec="pcm_f32le")))


def test_dither_is_not_amplified():
    assert abs(decoded(written([NOISE.clip(-1, 1) / 2**15]))).max() == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"piped": True},
        {"rf64": "always"},
        {"rf64": "always", "piped": True},
        {"container": "caf", "piped": True},
        {"container": "3gp", "codec": "aac"},
        {"container": "mp4", "codec": "aac", "piped": True, "movflags": "frag_keyframe+empty_moov"},
        {"container": "webm", "codec": "libopus", "rate": 48000, "piped": True, "live": "1"},
        {"container": "flac", "codec": "flac", "piped": True},
        {"container": "flac", "codec": "flac", "cover": True},
        {"container": "mp3", "codec": "libmp3lame", "cover": True},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_containers_with_no_duration_or_with_a_cover(settings):
    assert_heard(decoded(written([VOICE], **settings)))


@pytest.mark.parametrize("size", [0, 2, 32000, 2**31 - 1, 2**32 - 37])
def test_a_wavs_header_may_state_any_length(size):
    whole = written([VOICE])
    at = whole.index(b"data") + 4
    np.testing.assert_array_equal(decoded(whole[:at] + struct.pack("<I", size) + whole[at + 4 :]), decoded(whole))


@pytest.mark.parametrize("tags", [b"LIST\x64\0\0\0INFO" + b"\x7f" * 96, b"TAG" + b"\x7f" * 125])
def test_tags_after_a_wavs_data_are_not_sound(tags):
    np.testing.assert_array_equal(decoded(written([VOICE]) + tags), decoded(written([VOICE])))


def test_the_silent_frames_of_amr_keep_their_time():
    speech = b"".join(b"\x3c" + np.random.default_rng(seed).bytes(31) for seed in range(25))
    assert len(decoded(b"#!AMR\n" + speech + b"\x7c" * 50 + speech)) == 32000


def test_a_silent_track_is_passed_over_and_any_may_be_chosen():
    file = written([NOISE / 1000], [VOICE, VOICE], [other := voice(700, 0, 4)], container="matroska", codec="flac")
    assert_heard(decoded(file))
    (third := Recording(io.BytesIO(file), track=2)).decode_to(10**6)
    assert_heard(third.take(0, 10**6), other)


def test_a_file_that_cannot_be_read_whole_names_the_cause():
    opus = {"container": "ogg", "codec": "libopus", "rate": 48000}
    for file, cause in (
        (b"", "empty"),
        (written([VOICE], container="ipod", codec="aac").partition(b"moov")[0], "recording is interrupted"),
        (written([VOICE]) * 2, "several WAV files"),
        (written([VOICE], **opus) + written([VOICE, VOICE], **opus), "changes its format"),
    ):
        with pytest.raises(RequestError, match=cause):
            decoded(file)
