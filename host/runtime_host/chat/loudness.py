"""Finds where in a window there may be speech. Whisper makes up words for silence, and is vague about times near it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runtime_host.spec import SAMPLE_RATE, Floats, Samples

FRAME = SAMPLE_RATE // 50
SMOOTHING = 5
"""Frames. Over a tenth of a second, noise averages out and syllables do not."""
CLICK = SMOOTHING + 1
"""The most frames of sound that one can make."""
BANDS = [2, 12, 24, 48, 96]
"""Where each begins, in steps of 50 Hz. Noise would not be steady in a narrower one."""
SILENCE = 4.0
"""A level of -78 dBFS: above dither, and far below the quietest usable recording."""
STEADY = 2.0
"""Hiss and hum stay within this factor of their usual level, and speech does not."""
WORD = SAMPLE_RATE // 5
"""The least sound that may be one, in samples."""
_TAPER = np.hanning(FRAME).astype(np.float32)


class Loudness:
    """A *sound* is a frame that stands out from the window's background, in any one band."""

    def __init__(self, samples: Samples | Floats) -> None:
        frames = np.pad(samples, (0, -len(samples) % FRAME), "edge").reshape(-1, FRAME).astype(np.float32)
        frames -= frames.mean(axis=1, keepdims=True)
        self._levels = np.sqrt(np.square(frames).mean(axis=1))
        power = np.add.reduceat(np.square(abs(np.fft.rfft(frames * _TAPER))), BANDS, axis=1)
        bands = np.sqrt(_smooth(power) + FRAME * SILENCE**2 / 4)
        loud = (bands > STEADY * np.quantile(bands, 0.1, axis=0)).any(axis=1) & (self._levels > SILENCE)
        # A steady start is background too, though the recording may later be cut to a quieter one.
        changed = abs(np.log(bands / np.median(bands[: SAMPLE_RATE // FRAME], axis=0))) > np.log(STEADY)
        changes = np.flatnonzero(changed.any(axis=1)) * FRAME
        self.sounds = np.flatnonzero(loud) * FRAME
        """The first sample of each."""
        if len(changes) and changes[0] > SAMPLE_RATE:
            self.sounds = self.sounds[self.sounds >= changes[0]]

    @property
    def steady(self) -> bool:
        """Taking all bands together."""
        levels = _smooth(self._levels)
        return bool(levels.max() < STEADY * np.median(levels))

    @property
    def dynamic_range(self) -> float:
        """How many times louder its loudest moment is than its background."""
        levels = _smooth(self._levels)
        return float(levels.max() / (np.quantile(levels, 0.1) + 1))

    def span(self, start: int, end: int) -> tuple[int, int] | None:
        """The same samples without any silence at their ends. None if they have no sound."""
        within = self._within(start, end)
        return (max(start, int(within[0])), min(end, int(within[-1]) + FRAME)) if len(within) else None

    def pause(self, share: float) -> int | None:
        """A little way into the longest pause after this share of the window, if that is too long to be in a word."""
        start, end = int(len(self._levels) * share) * FRAME, len(self._levels) * FRAME
        marks = np.r_[start, self._within(start, end), end]
        longest = int((gaps := np.diff(marks)).argmax())
        return int(marks[longest]) + WORD if gaps[longest] > 2 * WORD else None

    def speech_within(self, start: int, end: int) -> bool:
        """Whether a word's worth of these samples is nearly as loud as what came before."""
        level = np.quantile(self._levels[: start // FRAME + 1], 0.9) / 4
        return int((self._levels[self._within(start, end) // FRAME] > level).sum()) * FRAME >= WORD

    def _within(self, start: int, end: int) -> NDArray[np.intp]:
        return self.sounds[(self.sounds + FRAME > start) & (self.sounds < end)]


def _smooth(rows: Floats) -> Floats:
    mirrored = rows[np.pad(np.arange(len(rows)), SMOOTHING // 2, "reflect")]
    return np.asarray(sliding_window_view(mirrored, SMOOTHING, axis=0).mean(axis=-1))
