"""Mixes a window's channels down to the one that Whisper hears, and corrects what recorders get wrong."""

from collections.abc import Sequence

import numpy as np

from runtime_host.spec import SAMPLE_RATE, Floats, Samples

from .loudness import CLICK, Loudness

FULL_SCALE = 2**15
WEIGHTS = {"FC": 1.0, "FL": 0.7, "FR": 0.7, "LFE": 0.1}
"""The centre carries a film's dialogue. LFE still counts, since a recorder's fourth microphone may be labelled so."""
OTHER_WEIGHT = 0.5
SAME, INVERTED = 0.98, -0.1
"""The correlations beyond which two channels are taken for copies, or for having opposite polarity."""
BLOCK = SAMPLE_RATE // 10
"""Where channels are copies, their polarity is judged per block, since it may change where files were joined."""
NOISIER = 3.0
"""How much less dynamic range a channel needs before it is left out in favour of another."""
QUIET = FULL_SCALE / 32
"""A window whose peaks stay below this level, which is -30 dBFS, is raised to it."""
PEAK_QUANTILE = 0.999
"""A click does not count as the peak."""


def downmix(window: Floats, names: Sequence[str], floor: float) -> Samples:
    """`window` has a column for each named channel, from -1 to 1. Nothing that peaks below `floor` is amplified."""
    if not len(window):
        return np.zeros(0, np.int16)
    channels = np.ascontiguousarray(window.T) * np.float32(FULL_SCALE)
    for channel in channels:
        if abs(offset := channel.mean()) > channel.std() / 10:
            channel -= offset
    mono = channels[0] if len(channels) == 1 else _mixed(channels, names)
    if floor * FULL_SCALE < (peak := _peak(mono)) < QUIET or peak > FULL_SCALE:  # A float file may pass full scale.
        mono *= min(max(peak, QUIET), FULL_SCALE) / peak
    return np.asarray(mono.round().clip(-FULL_SCALE, FULL_SCALE - 1), np.int16)


def _peak(samples: Floats) -> float:
    """One sample in seven estimates it well enough, and is much quicker to sort."""
    return float(np.quantile(abs(samples[..., ::7]), PEAK_QUANTILE))


def _mixed(channels: Floats, names: Sequence[str]) -> Floats:
    """The weighted mean, without channels that add only noise, and with those flipped that would cancel the loudest."""
    weights = np.array([WEIGHTS.get(name, OTHER_WEIGHT) for name in names], np.float32)
    if abs(_correlations(channels)).min() < SAME:
        useful = _useful(channels)
        channels, weights = channels[useful], weights[useful]
    count = channels.shape[1]
    blocks = np.pad(channels, ((0, 0), (0, -count % BLOCK))).reshape(len(channels), -1, BLOCK)
    local, overall = _correlations(blocks), _correlations(channels)[:, None]
    signs = np.where(np.where(abs(local) > SAME, local, overall) < INVERTED, np.float32(-1), np.float32(1))
    return np.asarray((blocks * (signs * weights[:, None] / weights.sum())[..., None]).sum(axis=0).ravel()[:count])


def _correlations(channels: Floats) -> Floats:
    """Of each channel with the loudest, along the last axis."""
    powers = np.square(channels).sum(axis=-1)
    loudest = powers.reshape(len(channels), -1).sum(axis=1).argmax()
    return np.asarray((channels * channels[loudest]).sum(axis=-1) / (np.sqrt(powers) * np.sqrt(powers[loudest]) + 1e-9))


def _useful(channels: Floats) -> list[bool]:
    """A channel is left out if a much cleaner one has sound whenever it does. A call's two speakers both stay."""
    gain = QUIET / min(max(_peak(channels), 1e-6), QUIET)
    heard = [Loudness(channel * np.float32(gain)) for channel in channels]

    def replaces(clean: Loudness, noisy: Loudness) -> bool:
        if len(clean.sounds) <= CLICK:
            return False
        if len(noisy.sounds) <= CLICK:
            return True
        own_sounds = len(np.setdiff1d(noisy.sounds, clean.sounds))
        is_noisy = noisy.dynamic_range < min(clean.dynamic_range / NOISIER, 10)
        return is_noisy and own_sounds <= max(CLICK, len(noisy.sounds) / 10)

    return [not any(replaces(other, each) for other in heard) for each in heard]
