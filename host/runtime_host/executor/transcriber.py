"""The Engine of a speech model. Each window has a lane of pages, and the windows' decoders step together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import xxhash

from runtime_host.models.decoder import products
from runtime_host.models.whisper import HOP, STRIDE, Whisper, encoder_inputs, frames_of
from runtime_host.spec import (
    PAGE_TOKENS,
    Batch,
    Device,
    EngineInfo,
    Extent,
    Floats,
    Graph,
    Hearing,
    HostError,
    KVSpace,
    LoadError,
    Options,
    Outcome,
    Samples,
    Segment,
    Window,
    check_window,
    habits_of,
    hookimpl,
    pages_for,
)

from .dictation import Dictation, Rules
from .errands import ErrandEngine
from .identity import host_digest
from .lowering import compile_graph, lower, rewrite, substitute

STEPS = 8
"""Of the decoder, in one tick."""
MOST_LANES = 8
"""By default. Beyond this, reading each lane's own keys and values takes nearly all of a step."""
NO_REPLIES = (
    "This model transcribes speech. Send it audio, at /v1/audio/transcriptions or with `runtime-host transcribe`."
)


class Listener:
    """Whisper's three programs, and the pages of some lanes."""

    def __init__(self, device: Device, model: Whisper, lanes: int, rows: int) -> None:
        self._model, self.positions = model, model.config.max_source_positions
        self._encode = compile_graph(model.encoder, device, self.positions, 1)
        self._decode = compile_graph(model.decoder, device, rows, lanes)
        self._spectrum = compile_graph(model.spectrum, device, self.positions * STRIDE, 1)
        self._pages: dict[KVSpace, list[list[int]]] = {}
        for space, positions in model.spaces.items():
            shape = 1 if space is model.scratch else lanes, pages_for(positions)
            self._pages[space] = np.arange(shape[0] * shape[1]).reshape(shape).tolist()
            device.allocate(space, shape[0] * shape[1])

    def hear(self, lane: int, samples: Samples) -> None:
        """Encode a window into a lane."""
        frames = frames_of(samples * np.float32(2**-15), self.positions)
        power = self._spectrum(Batch([Segment(0, len(frames), {})], inputs={"samples": frames})).outputs["power"]
        extents = self._extent(self._model.scratch, 0, self.positions) | self._heard(lane)
        self._encode(Batch([Segment(0, self.positions, extents)], inputs=encoder_inputs(power, self.positions)))

    def logits(self, feeds: Mapping[int, tuple[int, list[int]]]) -> Floats:
        """Run some tokens in each lane, from a position. Gives a row for the last of each."""
        segments = [
            Segment(position, len(feed), self._extent(self._model.own, lane, position + len(feed)) | self._heard(lane))
            for lane, (position, feed) in feeds.items()
        ]
        picks = [end - 1 for end in accumulate(segment.rows for segment in segments)]
        tokens = [token for _, feed in feeds.values() for token in feed]
        return self._decode(Batch(segments, tokens, picks)).outputs["logits"]

    def _heard(self, lane: int) -> dict[str, Extent]:
        return self._extent(self._model.cross, lane, self.positions)

    def _extent(self, space: KVSpace, lane: int, length: int) -> dict[str, Extent]:
        return {space.name: Extent(self._pages[space][lane][: pages_for(length)], length)}


@dataclass
class _Work:
    dictation: Dictation
    lane: int | None = None


class Transcriber(ErrandEngine[_Work]):
    def __init__(self, device: Device, info: EngineInfo, listener: Listener, rules: Rules) -> None:
        super().__init__(device, info)
        self._listener, self._rules = listener, rules
        self._heard = [b""] * info.max_lanes
        """The digest of each lane's last window, so that another try at one does not encode it again."""

    @hookimpl
    def transcribe(self, errand: int, window: Window) -> None:
        assert self.info.hearing
        check_window(window, self.info.hearing, self.info.vocabulary)
        self.errands[errand] = _Work(Dictation(self._rules, window))

    def advance(self, errands: Mapping[int, _Work]) -> list[Outcome]:
        """One window's encoder fills the cores alone. The decoder waits on memory, so its steps are shared."""
        if waiting := next((work for work in errands.values() if work.lane is None), None):
            self._seat(waiting)
        for _ in range(STEPS):
            if outcomes := self._step(errands):
                return outcomes
        return []

    def _seat(self, work: _Work) -> None:
        taken, samples = {other.lane for other in self.errands.values()}, work.dictation.window.samples
        if free := [lane for lane in range(self.info.max_lanes) if lane not in taken]:
            digest = xxhash.xxh3_128_digest(samples.tobytes())
            work.lane = lane = next((lane for lane in free if self._heard[lane] == digest), free[0])
            if self._heard[lane] != digest:
                self._listener.hear(lane, samples)
                self._heard[lane] = digest

    def _step(self, errands: Mapping[int, _Work]) -> list[Outcome]:
        room, running, outcomes = self.info.tick_rows, dict[int, tuple[int, Dictation]](), []
        for errand, work in errands.items():
            if work.lane is not None and len(work.dictation.feed) <= room:
                running[work.lane] = errand, work.dictation
                room -= len(work.dictation.feed)
        feeds = {lane: (dictation.position, dictation.feed) for lane, (_, dictation) in running.items()}
        for (errand, dictation), logits in zip(
            running.values(), self._listener.logits(feeds) if feeds else (), strict=True
        ):
            if not np.isfinite(logits).all():
                outcomes.append(Outcome(errand, HostError("The model gave logits that are not finite.")))
            elif heard := dictation.read(logits):
                outcomes.append(Outcome(errand, heard))
        return outcomes


def open_transcriber(device: Device, model: Whisper, options: Options) -> Transcriber:
    for name in ("context", "kv_tokens"):
        if getattr(options, name):
            raise LoadError(f"--{name.replace('_', '-')} is not for a speech model, whose window is fixed.")
    model = _adapted(model, device, options)
    config, habits, precision = model.config, habits_of(device), options.quantize or model.precision
    rules = Rules(model.controls, config.vocab_size, config.max_target_positions)
    lane_bytes = sum(pages_for(model.spaces[space]) * device.page_bytes(space) for space in (model.cross, model.own))
    fitting = device.free_bytes() // lane_bytes
    lanes = options.max_lanes or min(max(int(fitting * habits.pool_share), 1), MOST_LANES)
    if lanes > fitting:
        raise LoadError(f"A lane needs {lane_bytes >> 20} MiB, and free memory holds {fitting}. Lower --max-lanes.")
    window, languages = config.max_source_positions * STRIDE * HOP, tuple(rules.languages)
    default_language = model.controls.default_language
    info = EngineInfo(
        arithmetic_id=f"{device.arithmetic_id}/{host_digest()}/{precision}/kv-{model.own.format}",
        capabilities={"exact": device.exact, "transcription": True, "replies": NO_REPLIES},
        vocabulary=config.vocab_size,
        context=rules.context,
        max_lanes=lanes,
        tick_rows=max(habits.tick_rows, rules.context // 2 + lanes),
        page_tokens=PAGE_TOKENS,
        pages=0,
        step_bytes=sum(weight.size for _, weight, _ in products(model.decoder)),
        precision=precision,
        hearing=Hearing(window, rules.context // 2 - 1, languages or ("en",), bool(languages), default_language),
    )
    listener = Listener(device, model, lanes, info.tick_rows)
    # Verification may have withdrawn the Device's claim by now.
    return Transcriber(
        device, replace(info, capabilities={**info.capabilities, "exact": device.exact}), listener, rules
    )


def _adapted(model: Whisper, device: Device, options: Options) -> Whisper:
    """In the formats asked for. The spectrum stays in float32."""

    def space(old: KVSpace) -> KVSpace:
        return replace(old, format=options.kv_cache or old.format)

    def graph(old: Graph) -> Graph:
        return lower(rewrite(old, lambda op: substitute(op, KVSpace, space)), device, options.quantize)

    scratch, cross, own = map(space, model.spaces)
    encoder, decoder = graph(model.encoder), graph(model.decoder)
    return replace(model, encoder=encoder, decoder=decoder, scratch=scratch, cross=cross, own=own)
