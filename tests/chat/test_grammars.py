"""Grammars through a real worker process: the cache and the deadline on the scripted backend, then a real model."""

import asyncio
import gc
import json
from contextlib import closing

import jsonschema
import psutil
import pytest
from tokenizers import Tokenizer

from runtime_host.chat import grammars as module
from runtime_host.chat.checked import RequestError
from runtime_host.chat.grammars import Grammars
from runtime_host.chat.schemas import choice_rule, json_rule
from runtime_host.scheduler import Job
from runtime_host.serving import Unavailable, Worker
from runtime_host.spec import LONGEST_NUMBER, Generation, Options, Sampling
from support.scripted import install, journal, script
from support.servers import eventually
from support.text_models import END, save_text_model

SHORT = {"type": "string", "maxLength": 12}
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "title": SHORT,
            "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
            "facts": {"type": "array", "items": {"$ref": "#/$defs/fact"}, "minItems": 2, "maxItems": 2},
        },
        "required": ["title", "year", "facts"],
        "additionalProperties": False,
        "$defs": {"fact": {"anyOf": [SHORT, {"type": "null"}]}},
    },
    {"type": "array", "prefixItems": [{"enum": ["é😀", 2.5]}, {"format": "date", "type": "string"}], "items": False},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25},
]


class Session:
    def __init__(self, worker, end_token):
        self.worker, self.folder, self.end_token = worker, worker.artifact.path, end_token
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.grammars = Grammars(worker, self.tokenizer, {end_token})

    def handle(self, source):
        return self.grammars.handle(source, "grammar")

    def start(self, grammar=None, **fields):
        """The job's id, and a future of its text and its finish."""
        prompt = self.tokenizer.encode("Facts about Rome, as JSON:\n").ids
        job = Job(
            next(self.worker.job_ids), prompt, Generation(150, stop_tokens={self.end_token}, grammar=grammar, **fields)
        )
        tokens, reply = [], asyncio.get_running_loop().create_future()

        def listen(progress):
            tokens.extend(token for token, _, _ in progress[1])
            if progress[4]:
                reply.set_result((self.tokenizer.decode(tokens), progress[4]))

        self.worker.submit([(job, listen)])
        return job.id, reply

    async def say(self, rule, **fields):
        return await self.start(await self.handle(f"start: {rule}"), **fields)[1]


def sessions(model, backend, end_token, **options):
    with closing(Worker(str(model), Options(**options), backend)) as worker, asyncio.Runner() as runner:
        worker.wait()
        runner.run(worker.connect())
        session = Session(worker, end_token)
        yield lambda test: runner.run(test(session))
        worker.disconnect()


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "plugins", scripted="support.scripted"))
    yield from sessions(save_text_model(tmp_path / "model"), "scripted", END, max_lanes=1)


@pytest.fixture(scope="module")
def real():
    yield from sessions("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu_amx", 2, context=1024, kv_tokens=2048)


def test_requests_for_one_grammar_compile_it_once(scripted):
    async def test(session):
        handles = await asyncio.gather(*(session.handle('start: "a"') for _ in range(5)))
        assert {*handles} == {await session.handle('start: "a"')} != {await session.handle('start: "b"')}
        assert len(journal(session.folder, "compile")) == 2

    scripted(test)


def test_an_evicted_grammar_is_freed_once_no_job_needs_it(scripted, monkeypatch):
    monkeypatch.setattr(module, "CACHED", 1)

    def freed(session):
        gc.collect()
        return [entry["handle"] for entry in journal(session.folder, "free")]

    async def test(session):
        blocker, _ = session.start(namespace=script(then="wait"))
        _, queued = session.start(await session.handle('start: "a"'))
        for source in ('start: "b"', 'start: "c"'):
            await session.handle(source)
        assert await asyncio.to_thread(eventually, lambda: freed(session)) == [2]
        session.worker.cancel([blocker])
        assert await queued == ("", "stop")
        assert await asyncio.to_thread(eventually, lambda: freed(session)[1:]) == [1]

    scripted(test)


def test_a_grammar_that_is_slow_wrong_or_huge_fails_alone(scripted, monkeypatch):
    async def test(session):
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="took over"):
            patch.setattr(module, "DEADLINE_SECONDS", 0.05)
            await session.handle('start: "a" // slow')
        for source, reason in (("start: missing", "missing"), ("start: <|none|>", "none"), (" " * 2**21, "long")):
            with pytest.raises(RequestError, match=reason) as refusal:
                await session.handle(source)
            assert refusal.value.param == "grammar"
        assert await session.say('"b"') == ("", "stop")
        (session.folder / "go").touch()
        await session.handle('start: "a" // slow')
        assert len(journal(session.folder, "compile")) == 2

    scripted(test)


def test_a_grammar_that_a_worker_was_compiling_when_it_died_is_compiled_by_the_next(scripted):
    async def test(session):
        await session.handle('start: "a"')
        compiling = asyncio.ensure_future(session.handle('start: "a" // slow'))
        assert await session.start()[1] == ("", "stop")
        psutil.Process(session.worker.pid).kill()
        (session.folder / "go").touch()
        assert await session.start(await compiling)[1] == ("", "stop")
        assert session.worker.restarts == 1

    scripted(test)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_real_model_writes_valid_instances(real, schema):
    async def test(session):
        rule = json_rule(schema, True, "schema")
        for text, finish in await asyncio.gather(*(session.say(rule, choice=choice) for choice in range(6))):
            assert finish == "stop"
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())

    real(test)


def test_whitespace_and_digits_do_not_run_on(real):
    async def test(session):
        def favouring(**biases):
            pairs = ((session.tokenizer.encode(text).ids[0], bias) for text, bias in biases.items())
            return Sampling(tuple(pairs), temperature=0)

        rule = json_rule({"type": "object"}, True, "schema")
        assert await session.say(rule, sampling=favouring(**{"\n": 100, "{": 90, "}": 50})) == ("{\n\n}", "stop")

        text, finish = await session.say(json_rule({}, True, "schema"), sampling=favouring(**{"7": 100}))
        assert (text[:LONGEST_NUMBER], finish) == ("7" * LONGEST_NUMBER, "stop")
        assert "7" * (LONGEST_NUMBER + 1) not in text

        string = json_rule({"type": "string", "maxLength": 50}, True, "schema")
        text, _ = await session.say(string, sampling=favouring(**{"7": 100, '"': 50}))
        assert text == f'"{"7" * 50}"', "digits in free text are no number"

    real(test)


def test_a_real_model_makes_a_choice(real):
    async def test(session):
        options = ["yes", "yes, and no", "«no»"]
        rule = choice_rule(options, "choice")
        replies = await asyncio.gather(*(session.say(rule, choice=choice) for choice in range(8)))
        assert set(replies) <= {(option, "stop") for option in options}

    real(test)
