"""Recordings in every kind of file."""

import io
import json

import av
import numpy as np
import pytest

from .servers import SHARED_DATA

WHISPER = "openai/whisper-tiny"
SPEECH = SHARED_DATA / "speech"
needs_speech = pytest.mark.skipif(not SPEECH.exists(), reason="the recordings are not beside the repository")


def spoken():
    """The words of each recording, by its file."""
    lines = map(json.loads, (SPEECH / "transcripts.jsonl").read_text().splitlines())
    return {SPEECH / line["file"]: line["text"] for line in lines}


def encoded(samples, container="wav", codec="pcm_s16le", rate=16000, layout="mono", video=None):
    """A file's bytes. `samples` are 16-bit, with a column for each channel."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        if video:
            pictures = output.add_stream(video, 1, width=64, height=64, pix_fmt="yuv420p")
        stream = output.add_stream(codec, rate, layout=layout, bit_rate=64000)
        frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.int16).reshape(1, -1), "s16", layout)
        frame.sample_rate, frame.pts = rate, 0
        if video:
            output.mux([*pictures.encode(av.VideoFrame(64, 64, "yuv420p")), *pictures.encode()])
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def decoded(data):
    from runtime_host.chat.audio import Recording

    recording = Recording(io.BytesIO(data))
    recording.decode_to(10**9)
    return recording.take(0, 10**9)


def tone(seconds, rate=16000, hertz=440):
    return (np.sin(np.arange(int(seconds * rate)) * (2 * np.pi * hertz / rate)) * 10000).astype(np.int16)


def silence(seconds):
    return np.zeros(int(seconds * 16000), np.int16)
