"""Engines over tiny models, and a way to run jobs to their end."""

from string import printable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from runtime_host.executor import open_engine
from runtime_host.scheduler import Job, Scheduler
from runtime_host.spec import Admit, Artifact, Decode, Emit, Options, Prefill, Retire, TickPlan
from runtime_host_cpu_amx.device import CpuDevice

END = 130
GRAMMARS = [
    'start: %json {"type": "array", "minItems": 9, "items": {"type": "object", "required": ["name", "the rest"], '
    '"properties": {"name": {"type": "string", "maxLength": 5}, "the rest": {"enum": ["either", "entire", 12.5]}}, '
    '"additionalProperties": false}}',
    'start: (head /[0-9]{1,3}/ "</call>" <[129]>)* /[ -~]*/\nhead[lazy]: /[ -~]*[a-m]/',
    'start: /[a-e]{3}/ " and then the end"',
    "start: /[0-9]+(, [0-9]+)*/",
]


def tiny_tokenizer():
    """For the tiny models: ASCII, a few merges, and special tokens that end with END."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = [tuple(pair) for pair in ("th", "en", "re", "na", "me", '":', '",', '{"', "12", "Ġa")] + [("th", "e")]
    pieces = [*split.pre_tokenize_str(printable)[0][0], *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{token}|>" for token in range(len(pieces), END + 1)])
    return tokenizer


def compile_grammars(engine, sources=GRAMMARS):
    engine.grammar_tokenizer(tiny_tokenizer().to_str(), {END})
    return [engine.grammar_create(source) for source in sources]


def cpu_engine(folder, threads=2, **options):
    return open_engine(CpuDevice(threads), Artifact(folder), Options(**options))


def finish(scheduler, steps=1, emits=None):
    """Step until nothing is left. Returns all that each job emitted, by id."""
    emits = {} if emits is None else emits
    while scheduler.busy:
        collect(emits, (update.emit for update in scheduler.step(steps)))
    return emits


def collect(emits, news):
    for new in news:
        emit = emits.setdefault(new.lane, Emit(new.lane))
        assert emit.finish is None, "a job went on after its finish"
        emit.tokens += new.tokens
        emit.scores += new.scores
        emit.finish, emit.error = new.finish, new.error


class Driver:
    """Numbers the plans of one Engine, for tests that drive it by hand and through Schedulers in turn."""

    def __init__(self, engine):
        self.engine, self.plans = engine, []

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def tick(self, plan):
        events = self.engine.tick(plan._replace(sequence=len(self.plans) + 1))
        self.plans.append(plan)
        return events

    def run(self, **lists):
        return self.tick(TickPlan(0, **lists)).emits

    def schedule(self, jobs, strategy=None, steps=1):
        scheduler = Scheduler(self, strategy)
        for job in jobs:
            scheduler.submit(job)
        return finish(scheduler, steps)

    def alone(self, job: Job, chunk=256):
        """The plainest way to run a job: no seed, no drafts, no neighbours, and a token at a time."""
        emits, length = {}, len(job.prompt)
        self.run(admits=[Admit(job.id, job.prompt, job.generation, score_from=1 if job.score_prompt else None)])
        for start in range(0, length, chunk):
            collect(emits, self.run(prefills=[Prefill(job.id, start, min(chunk, length - start))]))
        while not emits[job.id].finish:
            collect(emits, self.run(decodes=[Decode(job.id)]))
        self.run(retires=[Retire(job.id)])
        return emits[job.id]
