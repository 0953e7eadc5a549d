"""Backends with faults planted in them.

The backend "faulty" has a target for each Device named in $FAULTY_TARGETS. Each faulty Engine is a backend of its own.
"""

import ctypes
import os
import signal
import threading
from dataclasses import replace

import numpy as np

from runtime_host import spec
from runtime_host.executor import open_engine
from runtime_host.executor.engine import Executor
from runtime_host.executor.lowering import rewrite
from runtime_host.executor.sampling import draw
from runtime_host.spec import Graph, Result, Target, hookimpl
from runtime_host.verify.reference import ReferenceDevice

from .scripted import install


def segfault(*_):
    ctypes.string_at(0)


class Sound(ReferenceDevice):
    formats = frozenset({"bf16", "q8_0"})

    @property
    def arithmetic_id(self):
        return f"{type(self).__name__}/{os.environ.get('FAULTY_VERSION')}"

    def page_bytes(self, space):
        if getattr(space, "codecs", None):
            raise spec.LoadError(f"It cannot keep keys and values in {space.format}.")
        return super().page_bytes(space)


def spoiling(kind, spoil):
    """A Device that passes the results of one kind of op through `spoil`."""

    def evaluate(self, op, *rest):
        result = Sound._evaluate(self, op, *rest)
        return spoil(np.array(result, np.float32)) if isinstance(op, kind) and len(result) else result

    return {"_evaluate": evaluate}


def misreading(kind, change):
    """A Device that runs `change(op, batch)` in place of one kind of op and its batch."""

    def evaluate(self, op, values, floats, batch):
        op, batch = change(op, batch) if isinstance(op, kind) else (op, batch)
        return Sound._evaluate(self, op, values, floats, batch)

    return {"_evaluate": evaluate}


def sampling(change):
    """A Device with a Sample of its own, which makes the draw `change(request)`."""

    def compile(self, graph, *sizes):
        if not (logits := [op.logits for op in graph.effects if isinstance(op, spec.Sample)]):
            return Sound.compile(self, graph, *sizes)
        program = Sound.compile(self, Graph({**graph.outputs, "drawn from": logits[0]}), *sizes)

        def run(batch):
            outputs = dict(program(batch).outputs)
            return Result(outputs, list(map(draw, outputs.pop("drawn from"), map(change, batch.draws))))

        return run

    return {"ops": {spec.Sample}, "compile": compile}


def overlapping(source):
    """A Device that can start steps early, and takes the token `~i` from the last step's draw `source(i)`."""

    class Program:
        def __init__(self, device, *arguments):
            self._run, self._last = sampling(lambda request: request)["compile"](device, *arguments), None

        def __call__(self, batch):
            return self.start(batch)()

        def start(self, batch):
            tokens = [token if token >= 0 else self._last.drawn[source(~token)].token for token in batch.tokens]
            self._last = result = self._run(replace(batch, tokens=tokens))
            return lambda: result

    return {"ops": {spec.Sample}, "compile": lambda *arguments: Program(*arguments)}


def _one_value(rows):
    rows[16:17, -1] *= 1.05
    return rows


def _forgetting(op, batch):
    return replace(op, window=op.window or 512), batch


def _first_keys(op, batch):
    """Attention that is not causal sees only 512 keys."""
    segments = [
        segment._replace(
            extents={name: it._replace(length=min(it.length, 512)) for name, it in segment.extents.items()}
        )
        for segment in batch.segments
    ]
    return op, batch if op.causal else replace(batch, segments=segments)


def _in_place(op, batch):
    """The state is updated where it lies, so rejected drafts stay in it."""
    segments = [
        segment._replace(
            extents={name: it._replace(pages=it.pages[:1] * len(it.pages)) for name, it in segment.extents.items()}
        )
        for segment in batch.segments
    ]
    return op, replace(batch, segments=segments)


def _fused_wrongly(self, graph, *sizes):
    """Each op is right alone, but a whole step drops its first residual."""

    def fuse(op):
        residual = isinstance(op, spec.Map) and [*map(type, op.sources)] == [spec.Embed, spec.Linear]
        return op.sources[1] if residual else op

    return Sound.compile(self, rewrite(graph, fuse), *sizes)


def _reads_stale(self, op, queries, batch):
    """Gives what lies past the end a weight of zero, and so lets its NaNs in."""
    rows = iter(Sound._attend(self, op, queries, batch))
    for segment in batch.segments:
        stale = self._pages[op.space][segment.extents[op.space.name].pages[-1], op.layer].astype(np.float32).sum()
        yield from (next(rows) + 0 * stale for _ in range(segment.rows))


DEVICES = {
    name: type(name, (Sound,), members)
    for name, members in {
        "sound": {},
        "sampler": overlapping(lambda draw: draw),
        "crossed": overlapping(lambda draw: 0),
        "scaled": spoiling(spec.Linear, lambda rows: rows * np.float32(1.0002)),
        "one_value": spoiling(spec.Linear, _one_value),
        "half_precision": spoiling(spec.Reduce, lambda rows: rows.astype(np.float16)),
        "unsteady": spoiling(spec.Linear, lambda rows: np.nextafter(rows, np.inf) if len(rows) == 1 else rows),
        "crashing": spoiling(spec.Attend, segfault),
        "killed": spoiling(spec.Attend, lambda _: os.kill(os.getpid(), signal.SIGKILL)),
        "raising": spoiling(spec.Attend, lambda _: 1 / 0),
        "crashing_at_once": {"__init__": segfault},
        "softmax_scale": misreading(spec.Attend, lambda op, batch: (replace(op, scale=op.scale * 1.01), batch)),
        "short_sighted": misreading(spec.Attend, _first_keys),
        "stores_wrongly": misreading(spec.Store, lambda op, batch: (replace(op, values=op.keys), batch)),
        "forgetful": misreading(spec.Attend, _forgetting),
        "wide_window": misreading(
            spec.Attend,
            lambda op, batch: (op if op.space.window or not op.window else replace(op, window=op.window + 1), batch),
        ),
        "no_rollback": misreading(spec.Scan, _in_place),
        "stale": {"_attend": _reads_stale},
        "fused": {"compile": _fused_wrongly},
        "half_a_page": {
            "write_page": lambda self, space, page, content: Sound.write_page(
                self, space, page, content[: len(content) // 2] * 2
            )
        },
        "no_mask": sampling(lambda request: request._replace(mask=None)),
        "no_top_p": sampling(lambda request: request._replace(sampling=replace(request.sampling, top_p=1))),
        "own_noise": sampling(lambda request: request._replace(key=request.key ^ 1)),
        "penalises_the_prompt": sampling(lambda request: request._replace(reply_start=0)),
    }.items()
}


class Faulty:
    name, spec_version, priority = "faulty", 1, 50

    def probe(self):
        return True

    def targets(self, options):
        names = os.environ["FAULTY_TARGETS"].split()
        if names == ["unlistable"]:
            segfault()
        return [Target(name, DEVICES[name], driver=os.environ.get("FAULTY_DRIVER", "")) for name in names]


def planning(change):
    return {"tick": hookimpl(lambda self, plan: Executor.tick(self, change(self, plan)))}


def generating(change):
    return planning(
        lambda _, plan: plan._replace(admits=[it._replace(generation=change(it.generation)) for it in plan.admits])
    )


def _retires_first(self, plan):
    if any(retire.lane not in self._lanes for retire in plan.retires):
        self._lanes.pop(plan.retires[0].lane).state.close()
    return plan


def _keeps_pages(self, plan):
    for retire in plan.retires:
        if not self._lanes[retire.lane].finished:
            self.sequence_fork(retire.lane)
    return plan


def _slow_leases(self):
    self._ticks += 1


def _leaves_a_thread(self):
    threading.Timer(7, lambda: None).start()


def _unchecked(self, sequence, snapshot):
    return self._start(sequence, (size for size in ()))


ENGINES = {
    "takes_any_number": planning(lambda self, plan: (setattr(self, "_sequence", 0), plan)[1]),
    "half_applies": planning(_retires_first),
    "keeps_cancelled": planning(_keeps_pages),
    "overruns": generating(lambda it: replace(it, max_tokens=it.max_tokens + 1)),
    "never_stops": generating(lambda it: replace(it, stop_tokens=frozenset())),
    "one_seed": generating(lambda it: replace(it, sampling_seed=0)),
    "no_bias": generating(lambda it: replace(it, sampling=replace(it.sampling, logit_bias=()))),
    "no_grammar": generating(lambda it: replace(it, grammar=None)),
    "no_adapter": generating(lambda it: replace(it, adapter=None)),
    "steers_at_once": generating(lambda it: replace(it, steering=it.steering and it.steering._replace(start=0))),
    "seeds_by_lane": planning(
        lambda _, plan: plan._replace(
            admits=[it._replace(generation=replace(it.generation, choice=it.lane)) for it in plan.admits]
        )
    ),
    "keeps_tiles": {"media_release": hookimpl(lambda self, handle: None)},
    "no_namespaces": {"_best": lambda self, tokens, _, precision: Executor._best(self, tokens, "", precision)},
    "endless_leases": {"_count_tick": _slow_leases},
    "leaves_a_thread": {"close": hookimpl(_leaves_a_thread)},
    "any_snapshot": {"space_restore": hookimpl(_unchecked)},
    "hides_taint": {
        "space_demote": hookimpl(lambda self, sequence, encoding: Executor.space_demote(self, sequence, "lossless"))
    },
    "evicts_all": {
        "cache_evict": hookimpl(lambda self, most_pages, protected_pages: Executor.cache_evict(self, most_pages, 0))
    },
    "cannot_cancel": {"op_cancel": hookimpl(lambda self, op: None)},
    "whole": {},
    "unverified": None,
}


class Opaque:
    spec_version, priority, runtime_classes = 1, -1, frozenset({"safetensors"})

    def __init__(self, name):
        self.name = name

    def probe(self):
        return True

    def open(self, artifact, options):
        engine = open_engine(ReferenceDevice(), artifact, options)
        if ENGINES[self.name] is not None:
            engine.__class__ = type(self.name, (Executor,), {"__module__": __name__, **ENGINES[self.name]})
        return engine


@hookimpl
def runtime_host_backends():
    return [Faulty(), *map(Opaque, ENGINES)]


def plant(folder, monkeypatch, targets="sound"):
    """Install these backends, for this process and for its children."""
    monkeypatch.setenv("FAULTY_TARGETS", targets)
    monkeypatch.syspath_prepend(install(folder, faulty=__name__))
