"""Decodes a recording a little at a time."""

import re
import struct
import wave
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO, TextIOBase
from itertools import chain, groupby
from os import PathLike
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple, NoReturn

import av
import numpy as np
from av.container import InputContainer

from runtime_host.spec import SAMPLE_RATE, Floats, Samples

from .checked import RequestError
from .downmix import downmix
from .loudness import CLICK, Loudness
from .transcripts import Audio

MOST_HOURS = 24
RATES = range(1_000, 768_001)
MAX_CHANNELS, MAX_TRACKS, MAX_WAV_CHUNKS = 32, 16, 64
MOST_DAMAGED_PACKETS = 16
"""In a row. A few are usual where a file was cut or joined, and are heard as silence."""
CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ac3,eac3,amr,ogg,mov,matroska,asf,avi,mpeg,mpegts,flv,wv"
"""By FFmpeg's names. None is a playlist, or any other kind of file that names further files."""
SEARCH_SAMPLES = 30 * SAMPLE_RATE
"""How much of a track is decoded at a time, in the search for one that has sound."""
DITHER, DEEP_DITHER = 2.0**-14, 2.0**-21
"""The peak below which there is only dither: in most files, and in lossless ones of more than 16 bits."""
MAX_SAMPLE = 2.0**16
"""Some programs write floats on the scale of 16-bit samples. Anything larger is damage."""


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


class _Chunk(NamedTuple):
    samples: Floats
    """With a column for each channel."""
    channels: list[str]


class Recording:
    """It holds only the samples that have been decoded and not yet passed. Every call may raise RequestError."""

    def __init__(self, file: BinaryIO, track: int | None = None) -> None:
        """With no `track`, it reads the file's default one, or if that is silent, the first that has sound."""
        self._container = _open(file)
        streams = self._container.streams
        if track is not None and track >= len(streams.audio):
            raise RequestError(f"The file has {len(streams.audio)} audio track(s), counted from 0.", "track")
        readable = [n for n, each in enumerate(streams.audio) if each.codec_context and track in (None, n)]
        if not readable:
            raise _undecodable("its audio is in a codec that cannot be read" if streams.audio else "it has no audio")
        track, *others = sorted(readable, key=lambda n: streams.audio[n] is not streams.best("audio"))
        if others:
            track = next((n for n in [track, *others][:MAX_TRACKS] if _has_sound(file, n)), track)
            self._container = _open(file)
        stream = self._container.streams.audio[track]
        self.stated_seconds = (self._container.duration or 0) / av.time_base or None
        """What its header says, if anything."""
        _check_length(self.stated_seconds or 0)
        self.decoded, self.ended = 0, False
        self._held: Floats = np.zeros((0, 0), np.float32)
        self._channels: list[str] = []
        codec = stream.codec_context
        deep = not codec.codec.lossy and codec.format is not None and codec.format.bits > 16
        self._floor = DEEP_DITHER if deep else DITHER
        self._chunks = _resampled(self._frames(stream))

    def decode_to(self, end: int) -> None:
        """Decode past sample `end`, if there is that much."""
        blocks = [self._held]
        try:
            while self.decoded <= end and not self.ended:
                if (chunk := next(self._chunks, None)) is None:
                    self.ended = True
                else:
                    blocks.append(chunk.samples)
                    self._channels = max(self._channels, chunk.channels, key=len)
                    self.decoded += len(chunk.samples)
        except av.FFmpegError as error:
            unsupported = isinstance(error, av.error.PatchWelcomeError)
            reason = "it changes its format or uses a rare one, so convert it to wav" if unsupported else error.strerror
            raise _undecodable(f"at {self.decoded / SAMPLE_RATE:.1f} s, {reason}") from None
        _check_length(self.decoded / SAMPLE_RATE)
        self._held = np.concatenate([_widened(block, len(self._channels)) for block in blocks])

    def take(self, start: int, count: int) -> Samples:
        """Of those decoded, as one channel. Everything before `start` is forgotten."""
        self._held = self._held[start - (self.decoded - len(self._held)) :]
        return downmix(self._held[:count], self._channels, self._floor)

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


def _open(file: BinaryIO) -> InputContainer:
    # No protocol has this name. With no pixels allowed, a video or a cover picture is never decoded.
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none", "max_pixels": "1"}
    source: Any = _Bytes(file)
    source.seek(0, 0)
    head = source.read(12)
    if head[:4] in (b"RIFF", b"RF64", b"BW64") and head[8:] == b"WAVE" and _understates_length(source):
        options["ignore_length"] = "1"
    source.seek(0, 0)
    try:
        container: InputContainer = av.open(source, "r", options=options, io_open=_refuse)
    except av.FFmpegError:
        if head[4:8] == b"ftyp":
            raise _undecodable("its MP4 index is missing or damaged, as when a recording is interrupted") from None
        unknown = "it is in no known format, or its start is missing or damaged. Try wav, mp3, flac, m4a, ogg or webm"
        raise _undecodable(unknown if head else "the file is empty") from None
    return container


def _understates_length(wav: _Bytes) -> bool:
    """Whether samples follow the stated end of a WAV's data, as when its writer never went back to mend the header."""
    rf64_size = None
    for _ in range(MAX_WAV_CHUNKS):
        start, header = wav.tell() + 8, wav.read(24).ljust(24, b"\0")
        name, size, data_size = struct.unpack("<4sI8xQ", header)
        if name == b"data":
            break
        rf64_size = data_size if name == b"ds64" else rf64_size
        wav.seek(start + size + size % 2, 0)
    else:
        return False
    if wav.seek(start + (size if rf64_size is None else rf64_size), 0) < 0:
        return False
    if (after := wav.read(9)).startswith(b"RIFF"):
        raise _undecodable("it is several WAV files joined end to end, so send each by itself")
    left = len(after) - wav.tell() + wav.seek(0, 2)
    chunk = re.match(rb"\0?[A-Za-z_][\w ]{3}(.{4})", after, re.DOTALL)
    is_metadata = after.startswith((b"ID3", b"TAG")) or (chunk and int.from_bytes(chunk[1], "little") <= left)
    return len(after) == 9 and not is_metadata


def _has_sound(file: BinaryIO, track: int) -> bool:
    with suppress(RequestError):  # Another track may be readable.
        recording, start = Recording(file, track), 0
        while not recording.ended or start < recording.decoded:
            recording.decode_to(start + SEARCH_SAMPLES)
            if len(samples := recording.take(start, SEARCH_SAMPLES)) and len(Loudness(samples).sounds) > CLICK:
                return True
            start += SEARCH_SAMPLES
    return False


def _widened(block: Floats, channels: int) -> Floats:
    """Where a file goes from mono to stereo, the mono part is copied to both channels."""
    return block if block.shape[1] == channels else np.resize(block.T, (channels, len(block))).T


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[_Chunk]:
    """Files that were joined may change their rate or their channels on the way."""
    for (rate, *_), alike in groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)):
        if rate not in RATES:
            raise _undecodable(f"its sample rate is {rate} Hz, outside {RATES[0]:,} to {RATES[-1]:,}")
        first = next(alike)
        if len(names := [channel.name for channel in first.layout.channels]) > MAX_CHANNELS:
            raise _undecodable(f"it has {len(names)} channels, and may have {MAX_CHANNELS}")
        resampler = av.AudioResampler("flt", first.layout, SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in chain([first], alike, [None]):
            if frame is not None:
                frame.pts = None
            for second in resampler.resample(frame):
                samples = np.asarray(second.to_ndarray(), np.float32).reshape(-1, len(names))
                yield _Chunk(np.where(abs(samples) <= MAX_SAMPLE, samples, 0), names)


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
