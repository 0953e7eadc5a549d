"""Files as people save them, and files that are not what they seem."""

import io
import socket
import struct

import numpy as np
import pytest

from runtime_host.chat import RequestError
from runtime_host.chat.audio import Recording
from support.sounds import decoded, encoded, tone


def pitch(samples):
    return abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout", "video"),
    [
        ("wav", "pcm_u8", 8000, "mono", None),
        ("wav", "pcm_f32le", 96000, "5.1", None),
        ("wav", "pcm_mulaw", 8000, "stereo", None),
        ("aiff", "pcm_s24be", 22050, "stereo", None),
        ("flac", "flac", 44100, "stereo", None),
        ("mp3", "libmp3lame", 44100, "stereo", None),
        ("ipod", "aac", 48000, "stereo", None),
        ("adts", "aac", 32000, "mono", None),
        ("mp4", "aac", 44100, "stereo", "mpeg4"),
        ("mpegts", "aac", 44100, "stereo", "mpeg2video"),
        ("ogg", "libopus", 48000, "stereo", None),
        ("webm", "libopus", 48000, "mono", None),
        ("webm", "libopus", 48000, "stereo", "libvpx"),
    ],
)
def test_any_rate_and_any_one_channel_is_heard_at_its_pitch_and_length(container, codec, rate, layout, video):
    channels = np.zeros((2 * rate, {"mono": 1, "stereo": 2, "5.1": 6}[layout]))
    channels[:, -1] = tone(2, rate)
    samples = decoded(encoded(channels, container, codec, rate, layout, video))
    assert len(samples) == pytest.approx(32000, abs=1200)
    assert pitch(samples) == pytest.approx(440, abs=1)
    assert samples.std() > 1000


def test_the_usual_format_keeps_every_sample():
    np.testing.assert_array_equal(decoded(encoded(tone(2.345))), tone(2.345))


def test_joined_files_may_differ_in_rate_and_channels():
    first = encoded(tone(1, 44100).repeat(2), "mp3", "libmp3lame", 44100, "stereo")
    samples = decoded(first + encoded(tone(2, 22050, 900), "mp3", "libmp3lame", 22050))
    assert len(samples) == pytest.approx(48000, abs=4000)
    assert (pitch(samples[:15000]), pitch(samples[-30000:])) == pytest.approx((440, 900), abs=2)


def test_a_wav_that_was_written_to_a_pipe_or_cut_short_gives_what_it_has():
    whole = encoded(tone(2))
    at = whole.index(b"data") + 4
    for size in (0, 2**32 - 1):
        assert len(decoded(whole[:at] + struct.pack("<I", size) + whole[at + 4 :])) == 32000
    assert len(decoded(whole[:-16001])) == 23999


def test_a_little_damage_keeps_the_time_and_much_is_refused():
    whole = bytearray(encoded(tone(8), "ipod", "aac"))
    middle = len(whole) // 3
    whole[middle : middle + 600] = b"\x55" * 600
    assert len(decoded(whole)) == pytest.approx(8 * 16000, abs=1024)
    whole[middle : 2 * middle] = b"\x55" * middle
    with pytest.raises(RequestError, match=r"cannot be decoded: at \d\.\d s"):
        decoded(whole)


@pytest.mark.parametrize("data", [b"", b"hello", bytes(5000), b"RIFF\0\0\0\0WAVE", b"\x89PNG\r\n\x1a\n" + bytes(99)])
def test_what_is_not_audio_is_refused(data):
    with pytest.raises(RequestError, match="cannot be decoded"):
        decoded(data)


@pytest.mark.parametrize("kind", [("wav", "pcm_s16le"), ("flac", "flac"), ("ipod", "aac"), ("webm", "libopus")])
def test_damage_anywhere_gives_samples_or_a_refusal(kind):
    whole, rng, refusals = encoded(tone(0.3), *kind), np.random.default_rng(0), 0
    for _ in range(150):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(-700, 100, 4)] = rng.integers(256, size=4)
        try:
            assert decoded(data.tobytes()).dtype == np.int16
        except RequestError:
            refusals += 1
    assert 0 < refusals < 150


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (secret := tmp_path / "secret.wav").write_bytes(encoded(tone(1)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in ("secret.wav", secret, f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"):
            for name, text in (
                ("list.ffconcat", f"ffconcat version 1.0\nfile {target}\n"),
                ("list.m3u8", f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"),
            ):
                (tmp_path / name).write_text(text)
                with (tmp_path / name).open("rb") as file, pytest.raises(RequestError, match="no known format"):
                    Recording(file)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_limits_hold_whatever_the_header_says(monkeypatch):
    with pytest.raises(RequestError, match="sample rate is 10 Hz"):
        decoded(encoded(tone(1, 10), rate=10))
    monkeypatch.setattr("runtime_host.chat.audio.MOST_HOURS", 2 / 3600)
    data = bytearray(encoded(tone(3), "flac", "flac"))
    with pytest.raises(RequestError, match="at most") as refusal:
        Recording(io.BytesIO(data))
    assert refusal.value.status == 413
    data[22:26] = struct.pack(">I", 100)  # Its count of samples.
    recording = Recording(io.BytesIO(data))
    with pytest.raises(RequestError, match="at most"):
        recording.decode_to(10**6)
