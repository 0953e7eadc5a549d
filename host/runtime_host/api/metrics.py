"""The server's figures: `/metrics` for Prometheus, and the same as JSON. Nothing is counted token by token."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import Catalogue, Stream
from runtime_host.serving import Gauges, Worker

from .http import Json, json_response
from .logs import Visit, milliseconds

if TYPE_CHECKING:
    from prometheus_client import Metric

PREFIX = "runtime_host_"
BOUNDS = [round(step * 10.0**power, 6) for power in range(-4, 3) for step in (1, 2, 3, 5, 7)][2:-1]
"""Of the latencies' buckets, in seconds: 0.3 ms to 500 s."""
OUTCOMES = ("completed", "cancelled", "failed")
TOKENS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Tokens of prompts that came from the cache.",
    "completion_tokens": "Tokens generated.",
}
COUNTERS = TOKENS | {
    "drafted_tokens": "Guessed tokens that the model has checked.",
    "accepted_tokens": "Guessed tokens that were right.",
    "audio_seconds": "Of recordings that were transcribed.",
    "preemptions": "Times that a reply gave up its lane, to resume later.",
    "restarts": "Workers started in place of one that died or hung.",
}
GAUGES = {
    "loaded": "1 while the model is in memory.",
    "replicas": "Copies of the model that can take work now.",
    "open_replies": "Requests whose reply is waiting or being generated.",
    "queue": "Jobs that wait for a lane.",
    "lanes": "Lanes in use.",
    "max_lanes": "Lanes in all.",
    "kv_pages_held": "KV pages in use.",
    "kv_pages_cached": "KV pages kept for reuse.",
    "kv_pages_free": "KV pages that hold nothing.",
    "admission_slots": "Slots of the admission service.",
    "admission_leases": "Slots that are leased.",
    "admission_queue": "Requests that wait for a slot.",
}
LATENCIES = {
    "first_token_seconds": "From a request's arrival to its first token.",
    "per_token_seconds": "A reply's mean time for each token after its first.",
}

router = APIRouter()


class Latency:
    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(BOUNDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self._sum += seconds

    def figures(self) -> Json:
        """Each bucket counts the times up to its bound."""
        totals = [*accumulate(self._counts)]
        quantiles = {f"p{rank}": self._quantile(totals, rank / 100) for rank in (50, 95, 99)}
        buckets = dict(zip([*map(str, BOUNDS), "+Inf"], totals, strict=True))
        return {"count": totals[-1], "sum": self._sum, **quantiles, "buckets": buckets}

    def _quantile(self, totals: list[int], share: float) -> float | None:
        """By a straight line within its bucket, as Prometheus finds it."""
        if not totals[-1]:
            return None
        index = bisect_left(totals, rank := share * totals[-1])
        low, high = [0, *BOUNDS][index], [*BOUNDS, BOUNDS[-1]][index]
        return high - (high - low) * (totals[index] - rank) / self._counts[index]


@dataclass
class Tally:
    """One model's, which outlasts its workers."""

    counts: Counter[str] = field(default_factory=Counter)
    replies: Counter[str] = field(default_factory=Counter)
    first_token: Latency = field(default_factory=Latency)
    per_token: Latency = field(default_factory=Latency)


@dataclass
class OpenReply:
    model: str
    visit: Visit
    counted: Counter[str] = field(default_factory=Counter)
    """The tokens that are already in the Tally."""
    timed: bool = False


class Meter:
    """A reply is counted when it ends, and so far as it has come whenever the figures are read."""

    def __init__(self, models: Catalogue) -> None:
        self._models = models
        self.open: dict[Stream, OpenReply] = {}
        self.admission: Callable[[], dict[str, Json]] = dict
        """Gives that service's gauges for each model."""
        self._seen: WeakKeyDictionary[Worker, Counter[str]] = WeakKeyDictionary()
        self._began = time.monotonic()
        self._requests: Counter[tuple[str, int]] = Counter()
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)

    def count(self, route: str, status: int) -> None:
        self._requests[route, status] += 1

    def add(self, visit: Visit, model: str, **counts: int) -> None:
        """For work that is no reply."""
        self._tallies[model].counts.update(counts)
        visit.facts |= {"model": model, **counts}

    def follow(self, visit: Visit, model: str, stream: Stream) -> None:
        self.open[stream] = OpenReply(model, visit)
        stream.on_end.append(self._end)

    def figures(self) -> Json:
        for stream, reply in self.open.items():
            self._catch_up(stream, reply)
        loaded, slots = self._absorb(), self.admission()
        names, requests = sorted({*loaded, *slots, *self._tallies}), sorted(self._requests.items())
        return {
            "uptime_seconds": time.monotonic() - self._began,
            "requests": [{"route": route, "status": status, "count": count} for (route, status), count in requests],
            "models": {name: self._of_model(name, loaded.get(name)) | slots.get(name, {}) for name in names},
        }

    def _of_model(self, name: str, worker: Worker | None) -> Json:
        tally, gauges = self._tallies[name], worker.gauges if worker else Gauges()
        return {
            **{kind: tally.counts[kind] for kind in COUNTERS},
            "replies": {outcome: tally.replies[outcome] for outcome in OUTCOMES},
            "loaded": int(bool(worker and not worker.failure)),
            "replicas": worker.replicas if worker else 0,
            "open_replies": sum(reply.model == name for reply in self.open.values()),
            "queue": gauges.queue,
            "lanes": gauges.lanes,
            "max_lanes": worker.wait().info.max_lanes if worker else 0,
            **{f"kv_pages_{use}": pages for use, pages in gauges.pages._asdict().items()},
            "first_token_seconds": tally.first_token.figures(),
            "per_token_seconds": tally.per_token.figures(),
        }

    def _absorb(self) -> dict[str, Worker]:
        """Tally what the loaded models' workers have counted, since each counts from zero. Returns them."""
        workers = {name: model.worker for name, model in self._models.loaded().items()}
        for name, worker in workers.items():
            counts = Counter(drafted_tokens=worker.gauges.drafted, accepted_tokens=worker.gauges.accepted)
            counts.update(preemptions=worker.gauges.preempted, restarts=worker.restarts)
            self._tallies[name].counts += counts - self._seen.get(worker, Counter())
            self._seen[worker] = counts
        return workers

    def _catch_up(self, stream: Stream, reply: OpenReply) -> None:
        tally, usage = self._tallies[reply.model], stream.usage
        news = Counter({kind: getattr(usage, kind) for kind in TOKENS}) - reply.counted
        tally.counts += news
        reply.counted += news
        if stream.first_token is not None and not reply.timed:
            tally.first_token.observe(waited := stream.first_token - reply.visit.began)
            reply.visit.facts["first_token_ms"], reply.timed = milliseconds(waited), True

    def _end(self, stream: Stream) -> None:
        self._catch_up(stream, reply := self.open.pop(stream))
        self._absorb()
        tally, later = self._tallies[reply.model], max(writer.tokens for writer in stream.writers) - 1
        tally.replies[stream.status] += 1
        if stream.first_token is not None and later > 0:
            tally.per_token.observe((time.monotonic() - stream.first_token) / later)
        reply.visit.facts |= {"model": reply.model, **reply.counted, "outcome": stream.status}
        if stream.failure and stream.status == "failed":
            reply.visit.facts["error"] = stream.failure.code


@dataclass
class Exposition:
    """The figures, as a collector of prometheus-client."""

    figures: Json

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        yield GaugeMetricFamily(f"{PREFIX}uptime_seconds", "Since the server began.", self.figures["uptime_seconds"])
        requests = CounterMetricFamily(f"{PREFIX}requests", "HTTP requests answered.", labels=["route", "status"])
        for row in self.figures["requests"]:
            requests.add_metric([row["route"], str(row["status"])], row["count"])
        yield requests
        models = self.figures["models"].items()
        replies = CounterMetricFamily(f"{PREFIX}replies", "Replies that have ended.", labels=["model", "outcome"])
        for model, figures in models:
            for outcome, count in figures["replies"].items():
                replies.add_metric([model, outcome], count)
        yield replies
        for name, meaning in (COUNTERS | GAUGES).items():
            family = (GaugeMetricFamily if name in GAUGES else CounterMetricFamily)(
                PREFIX + name, meaning, labels=["model"]
            )
            for model, figures in models:
                if name in figures:
                    family.add_metric([model], figures[name])
            yield family
        for name, meaning in LATENCIES.items():
            histogram = HistogramMetricFamily(PREFIX + name, meaning, labels=["model"])
            for model, figures in models:
                histogram.add_metric([model], [*figures[name]["buckets"].items()], figures[name]["sum"])
            yield histogram


@router.get("/metrics")
async def show_metrics(http: HttpRequest) -> Response:
    from prometheus_client.exposition import choose_encoder

    encode, media_type = choose_encoder(http.headers.get("accept", ""))
    return Response(encode(Exposition(http.app.state.meter.figures())), media_type=media_type)


@router.get("/admin/stats")
async def show_stats(http: HttpRequest) -> Response:
    return json_response(http.app.state.meter.figures(), headers={"cache-control": "no-store"})
