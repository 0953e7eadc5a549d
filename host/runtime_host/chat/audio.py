"""Decodes a recording a little at a time."""

import wave
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO, TextIOBase
from itertools import chain, groupby
from os import PathLike
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NoReturn

import av
import numpy as np

from runtime_host.spec import SAMPLE_RATE, Floats, Samples

from .checked import RequestError
from .transcripts import Audio

MOST_HOURS = 24
RATES = range(1_000, 768_001)
MOST_DAMAGED_PACKETS = 16
"""In a row. A few are usual where a file was cut or joined, and are heard as silence."""
CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ac3,eac3,amr,ogg,mov,matroska,asf,avi,mpeg,mpegts,wv"
"""By FFmpeg's names. None is a playlist, or any other kind of file that names further files."""


class _Bytes:
    """A file without its name, so that its content alone decides its format. Closing the file ends the decoding."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        with suppress(ValueError):
            return self._file.read(size)
        return b""

    def seek(self, offset: int, whence: int) -> int:
        with suppress(ValueError, OSError, OverflowError):  # A damaged header can point anywhere.
            self._file.seek(offset, whence)
            return self._file.tell()
        return -1

    def tell(self) -> int:
        return self.seek(0, 1)


@contextmanager
def seekable(audio: Audio) -> Iterator[BinaryIO]:
    """A pipe is copied to a temporary file, since an m4a's index may come last."""
    with ExitStack() as stack:
        if isinstance(audio, str | PathLike):
            audio = stack.enter_context(Path(audio).open("rb"))
        elif isinstance(audio, bytes):
            audio = BytesIO(audio)
        elif isinstance(audio, np.ndarray):
            audio = _wav(audio)
        elif not hasattr(audio, "seekable") or isinstance(audio, TextIOBase):
            raise RequestError("Give the audio as a path, a file's bytes, a binary file, or an array.", "file")
        if not audio.seekable():
            copyfileobj(audio, copy := stack.enter_context(TemporaryFile()))
            audio = copy
        audio.seek(0)
        yield audio


def _wav(samples: Samples | Floats) -> BytesIO:
    if samples.ndim == 1 and samples.dtype.kind == "f" and np.abs(samples).max(initial=0) < 2:
        samples = (samples.astype(np.float32) * 2**15).round().clip(-(2**15), 2**15 - 1).astype(np.int16)
    if samples.ndim != 1 or samples.dtype != np.int16:
        raise RequestError("An array should be one channel at 16 kHz: int16, or floats from -1 to 1.", "file")
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file


class Recording:
    """It holds only the samples that have been decoded and not yet passed. Every call may raise RequestError."""

    def __init__(self, file: BinaryIO) -> None:
        # No protocol has this name. With no pixels allowed, a video or a cover picture is never decoded.
        options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none", "max_pixels": "1"}
        source: Any = _Bytes(file)
        try:
            self._container = av.open(source, "r", options=options, io_open=_refuse)
        except av.FFmpegError:
            raise _undecodable(
                "it is in no known format, or is damaged. Try wav, mp3, flac, m4a, ogg or webm"
            ) from None
        stream = self._container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):
            raise _undecodable("it has no audio track that can be read")
        self.stated_seconds = (self._container.duration or 0) / av.time_base or None
        """What its header says, if anything."""
        _check_length(self.stated_seconds or 0)
        self.decoded, self.ended = 0, False
        self._held: Samples = np.zeros(0, np.int16)
        self._chunks = _resampled(self._frames(stream))

    def decode_to(self, end: int) -> None:
        """Decode past sample `end`, if there is that much."""
        chunks = [self._held]
        try:
            while self.decoded <= end and not self.ended:
                if (chunk := next(self._chunks, None)) is None:
                    self.ended = True
                else:
                    chunks.append(chunk)
                    self.decoded += len(chunk)
        except av.FFmpegError as error:
            raise _undecodable(f"at {self.decoded / SAMPLE_RATE:.1f} s, {error.strerror}") from None
        _check_length(self.decoded / SAMPLE_RATE)
        self._held = np.concatenate(chunks)

    def take(self, start: int, count: int) -> Samples:
        """Of those decoded. Everything before `start` is forgotten."""
        self._held = self._held[start - (self.decoded - len(self._held)) :]
        return self._held[:count]

    def _frames(self, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
        damaged, last, fault = 0, None, None
        for packet in self._container.demux(stream):
            try:
                frames = stream.decode(packet)
            except av.FFmpegError as error:
                if (damaged := damaged + 1) > MOST_DAMAGED_PACKETS:
                    raise
                fault = error
                continue
            for frame in frames:
                if damaged and last is not None:
                    yield _silence(last, damaged)
                yield frame
                damaged, last = 0, frame
        if fault and last is None:
            raise fault


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[Samples]:
    """Files that were joined may change their rate or their channels on the way."""
    for (rate, *_), alike in groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)):
        if rate not in RATES:
            raise _undecodable(f"its sample rate is {rate} Hz, outside {RATES[0]:,} to {RATES[-1]:,}")
        resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in chain(alike, [None]):
            if frame is not None:
                frame.pts = None
            for second in resampler.resample(frame):
                yield np.asarray(second.to_ndarray()[0], np.int16)


def _silence(like: av.AudioFrame, times: int) -> av.AudioFrame:
    frame = av.AudioFrame(like.format.name, like.layout.name, like.samples * times)
    frame.sample_rate = like.sample_rate
    for plane in frame.planes:
        plane.update(bytes(plane.buffer_size))
    return frame


def _refuse(url: str, *_: object) -> NoReturn:
    raise _undecodable("it refers to another file, and only the upload itself is read")


def _undecodable(reason: str) -> RequestError:
    return RequestError(f"The audio cannot be decoded: {reason}.", "file", "invalid_audio")


def _check_length(seconds: float) -> None:
    if seconds > MOST_HOURS * 3600:
        raise RequestError(f"The audio may last at most {MOST_HOURS} hours.", "file", "audio_too_long", 413)
