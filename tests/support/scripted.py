"""A backend that says what it is told to, and keeps a journal of what it was asked.

A request's script travels as its `cache_salt`; see `script`. Its model's config.json may set "capabilities", the
"reply" to a request with no script, and "on_open" to "hang", "die" or "raise". Grammars are really compiled,
but a script is said whatever they allow. With a file named "drifting", each process has its own arithmetic id.
"""

import dataclasses
import json
import os
import sys
import time
import uuid
from itertools import count
from pathlib import Path

from runtime_host.executor.grammars import Grammar, Lexicon
from runtime_host.spec import Drawn, Emit, EngineInfo, Finish, Memory, TickEvents, hookimpl

CAPABILITIES = dict.fromkeys(["logprobs", "prompt_logprobs", "logit_bias", "penalties", "grammars"], True)
NEWER_CAPABILITIES = dict.fromkeys(["min_tokens", "token_filters", "thinking_budget", "penalty_window"], True)
"""A model has these only if its config.json says so."""


def script(say=(), then="end", burst=1, pause=0.0):
    """Emit `say`, `burst` tokens a tick, sleeping `pause` each tick. Then "end", "repeat", "wait" or "fail".

    Or "die" or "hang", which the worker does; with " once" after them, the next worker ends the reply instead.
    """
    return json.dumps({"say": list(say), "then": then, "burst": burst, "pause": pause, "tag": uuid.uuid4().hex})


def journal(folder, event, salt=None):
    """The entries for "open", "close", "admit", "retire", "compile" or "free", of one script or of all."""
    file = folder / "journal"
    entries = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else ())
    return [entry for entry in entries if entry["event"] == event and salt in (None, entry.get("salt"))]


def install(folder, **entry_points):
    """Make a folder that, on the import path, holds a distribution with these plugins."""
    info = folder / "test_plugins-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugins\nVersion: 1\n")
    lines = [f"{name} = {module}\n" for name, module in entry_points.items()]
    (info / "entry_points.txt").write_text("[runtime_host]\n" + "".join(lines))
    return folder


def search_path(folder):
    """A PYTHONPATH on which this backend is installed."""
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return os.pathsep.join(map(str, [install(folder, scripted=__name__), Path(__file__).parents[1], *inherited]))


class Lane:
    def __init__(self, admit, reply):
        self.admit, self.generation = admit, admit.generation
        self.salt = self.generation.namespace.split("\n", 1)[-1]  # Past the hash of the adapter and the steering.
        self.script = json.loads(self.generation.namespace.rpartition("\n")[2] or script(reply))  # Past a lock's epoch.
        self.position, self.said = 0, admit.generated
        if admit.generated and self.script["then"].endswith(" once"):
            self.script["then"] = "end"

    def drawn(self, token):
        ranks = self.generation.alternatives
        if ranks is None:
            return Drawn(token)
        return Drawn(token, -token / 8, tuple((token + rank, -(token + rank) / 8) for rank in range(ranks)))

    def prefill(self, rows):
        time.sleep(self.script["pause"])
        tokens, start = self.admit.tokens, self.position
        self.position += rows
        emit = self.decode() if self.position == len(tokens) else Emit(self.admit.lane)
        if self.admit.score_from:
            emit.scores = [self.drawn(token) for token in tokens[start + 1 : self.position + 1]]
        return emit

    def decode(self):
        time.sleep(self.script["pause"])
        emit, say, then = Emit(self.admit.lane), self.script["say"], self.script["then"]
        for _ in range(self.script["burst"]):
            if self.said == self.generation.max_tokens:
                break
            if self.said < len(say) or then == "repeat":
                token = say[self.said % len(say)]
            elif then == "end":
                token = min(self.generation.stop_tokens)
            elif then.startswith(("die", "hang")):
                if emit.tokens:
                    break
                os._exit(9) if then.startswith("die") else time.sleep(3600)
            elif then == "fail":
                return Emit(emit.lane, finish=Finish.ERROR, error="The logits are not finite.")
            else:
                time.sleep(0.005)
                return emit
            self.said += 1
            emit.tokens.append(self.drawn(token))
            if token in self.generation.stop_tokens:
                return dataclasses.replace(emit, finish=Finish.STOP)
        return dataclasses.replace(emit, finish=Finish.LENGTH if self.said == self.generation.max_tokens else None)


class ScriptedEngine:
    def __init__(self, folder, options):
        self.folder, self.options, self.lanes = folder, options, {}
        self.grammars, self.handles = set(), count(1)
        self.config = json.loads((folder / "config.json").read_bytes())
        self.arithmetic = f"scripted/{os.getpid()}" if (folder / "drifting").exists() else "scripted"
        pools = {name: value for name, value in os.environ.items() if name.endswith(("_THREADS", "_POLICY"))}
        self.note("open", pid=os.getpid(), options=vars(options), pools=pools, modules=list(sys.modules))

    def note(self, event, **details):
        with (self.folder / "journal").open("a") as file:
            file.write(json.dumps({"event": event, **details}) + "\n")

    @hookimpl
    def describe(self):
        return EngineInfo(
            arithmetic_id=self.arithmetic,
            capabilities=CAPABILITIES | self.config.get("capabilities", {}),
            vocabulary=self.config["vocab_size"],
            context=self.options.context or 512,
            max_lanes=self.options.max_lanes or 8,
            tick_rows=16,
            page_tokens=16,
            pages=4096,
            page_bytes=1024,
            precision="none",
        )

    @hookimpl
    def memory(self):
        return Memory(0, 0, 4096)

    @hookimpl
    def tick(self, plan):
        for retire in plan.retires:
            lane = self.lanes.pop(retire.lane)
            self.note("retire", salt=lane.salt, position=lane.position, said=lane.said)
        for admit in plan.admits:
            assert admit.generation.grammar in {None, *self.grammars}, "a grammar was freed too soon"
            self.lanes[admit.lane] = Lane(admit, self.config.get("reply", ()))
            fields = dataclasses.asdict(admit.generation) | {"stop_tokens": sorted(admit.generation.stop_tokens)}
            self.note("admit", salt=self.lanes[admit.lane].salt, tokens=list(admit.tokens), **fields)
        emits = [self.lanes[prefill.lane].prefill(prefill.rows) for prefill in plan.prefills]
        emits += [self.lanes[decode.lane].decode() for decode in plan.decodes]
        return TickEvents(plan.sequence, [emit for emit in emits if emit.tokens or emit.scores or emit.finish])

    @hookimpl
    def grammar_tokenizer(self, tokenizer, end_tokens):
        self.lexicon = Lexicon(tokenizer, end_tokens, self.config["vocab_size"])

    @hookimpl
    def grammar_create(self, source):
        """One that ends in "// slow" waits for a file named "go" in the model's folder."""
        while source.endswith("// slow") and not (self.folder / "go").exists():
            time.sleep(0.01)
        Grammar(self.lexicon, source)
        self.grammars.add(handle := next(self.handles))
        self.note("compile", handle=handle, source=source)
        return handle

    @hookimpl
    def grammar_free(self, handle):
        self.grammars.remove(handle)
        self.note("free", handle=handle)

    @hookimpl
    def close(self):
        self.note("close")


class ScriptedBackend:
    name = "scripted"
    spec_version = 1
    runtime_classes = frozenset({"safetensors"})
    priority = 1000

    def probe(self):
        return True

    def open(self, artifact, options):
        engine = ScriptedEngine(artifact.path, options)
        print("A plugin may print.", flush=True)
        match engine.config.get("on_open"):
            case "hang":
                time.sleep(3600)
            case "die":
                os._exit(9)
            case "raise":
                raise MemoryError("no room\nfor the weights")
        return engine


@hookimpl
def runtime_host_backends():
    return [ScriptedBackend()]
