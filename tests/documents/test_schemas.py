"""Our models, the schemas made from them, and upstream's schemas accept and refuse the same documents."""

import json
import random
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from referencing import Registry, Resource

from runtime_host.documents import DocumentError
from runtime_host.documents.reader import Document, read_json, shaped
from runtime_host.schemas import DOCUMENTS, schemas
from support import profiles, receipts
from support.documents import (
    FORMATS,
    GONE,
    changed,
    eliza,
    hitch_lock,
    hitch_model,
    hitch_runtime,
    own_lock,
    own_manifest,
)

UPSTREAM = {
    "eliza-1-manifest": "eliza/eliza-1.manifest.v1.json",
    "hitch-inference-lock": "hitch/inference-lock.schema.json",
    "hitch-runtime-manifest": "hitch/inference-runtime-manifest.schema.json",
    "hitch-model-manifest": "hitch/local-model-manifest.schema.json",
    "model-node-binding": "hitch/model-node-binding.schema.json",
}
SAMPLES = {
    "eliza-1-manifest": [eliza(), eliza() | {"releaseChannel": "base-v1"}, eliza() | {"defaultEligible": True}],
    "hitch-inference-lock": [hitch_lock(backend) for backend in ("cpu", "cuda", "metal", "node")],
    "hitch-runtime-manifest": [hitch_runtime(backend) for backend in ("cpu", "metal", "node")],
    "hitch-model-manifest": [hitch_model()],
    "model-node-binding": [hitch_lock("node")["model_node"]],
    "bundle-manifest": [own_manifest()],
    "inference-lock": [own_lock()],
    "receipt": [receipts.sample()],
    "steering-profile": profiles.profiles(),
    "steering-calibration": [profiles.calibration()],
}
SHARED = {"atCommit", "base", "repo", "sha256"}
"""Objects with one of these fields occur many times, and have one definition."""
OF_ANY = [GONE, None, True, 0, "", [], {}]
OF_KIND = {
    bool: [False, 1],
    int: [-2, -1, 1, 1.0, 1.5, 2, 131071, "1"],
    str: ["x", "1", "2", 1],
    list: [["text", "text"], ["text"], [None]],
}
OF_FIELD = {
    "path": ["/a", "..", "../a", "a/..", "a/../b", "..a", "a..", "a/..b", "a\nb"],
    "publishedAt": ["2026-02-30T00:00:00Z", "2026-01-01", "2026-01-01T00:00:00", "2026-01-01T00:00:00.5+05:30"],
    "version": ["1.0", "1.0.0-rc.1", "1.0.0+a", "v1.0.0"],
    "sglang_version": ["v1.2.3", "1.2", "1.2.3 and more"],
    "node_id": ["-a", "a b", "a" * 128, "a" * 129],
}


def places(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield ".".join(map(str, (*path, key))), inner
        yield from places(inner, (*path, key))


def fresh_places(value, seen, path=""):
    """Like `places`, but without those that it has seen with the same value, and inside each shared kind only once."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if (mark := (place := f"{path}{key}", repr(inner))) not in seen:
            seen.add(mark)
            yield place, inner
            shape = frozenset(inner) if isinstance(inner, dict) and SHARED & inner.keys() else mark[::-1]
            if shape not in seen:
                seen.add(shape)
                yield from fresh_places(inner, seen, f"{place}.")


def edits(document, siblings, words, seen):
    """Changes to one place each: a wrong type, a value near a bound, a word of the schema, a sibling's value."""
    yield "unknown", 1
    own = dict(places(document))
    for sibling in siblings:
        for path, value in places(sibling):
            if own.get(path, GONE) != value and (path.rpartition(".")[0] in own or "." not in path):
                yield path, value
    for path, value in fresh_places(document, seen):
        name = path.rpartition(".")[2]
        near = [value.upper(), value[:-1], f"{value}0"] if isinstance(value, str) else []
        kind = int if isinstance(value, float) else type(value)
        for other in (*OF_ANY, *OF_KIND.get(kind, ()), *OF_FIELD.get(name, ()), *near, *words.get(repr(value), ())):
            yield path, other
        if isinstance(value, dict):
            yield f"{path}.unknown", 1


def enumerations(schema):
    """For each value of an enum, all the values of the enums that hold it."""
    words = {}
    for path, values in places(schema):
        for value in values if path.endswith(".enum") else ():
            words.setdefault(repr(value), []).extend(values)
    return words


def mutants(samples, schema):
    """Every single edit, and some random pairs."""
    words, chance, seen = enumerations(schema), random.Random(0), set()
    for document in samples:
        yield {}, document
        singles = list(edits(document, samples, words, seen))
        pairs = [chance.sample(singles, 2) for _ in range(30)]
        for changes in map(dict, [*([single] for single in singles), *pairs]):
            try:
                yield changes, changed(document, changes)
            except (KeyError, IndexError, TypeError):  # The first edit removed the place of the second.
                continue


def accepts(kind, document, file):
    file.write_text(json.dumps(document))
    try:
        return not list(shaped(kind, read_json(file), file).conditions())
    except DocumentError:
        return False


def validator(schema, *referred):
    registry = Registry().with_resources((each["$id"], Resource.from_contents(each)) for each in referred)
    return Draft202012Validator(schema, registry=registry, format_checker=Draft202012Validator.FORMAT_CHECKER)


def compare(name, schema, samples, file, *referred):
    judge, verdicts = validator(schema, *referred), []
    for changes, document in mutants(samples, schema):
        verdicts.append(judge.is_valid(document))
        assert accepts(DOCUMENTS[name], document, file) == verdicts[-1], changes
    assert verdicts[0] and verdicts.count(True) >= 5 and verdicts.count(False) >= 50


@pytest.mark.skipif(not FORMATS.exists(), reason="upstream's schemas are not here")
@pytest.mark.parametrize("name", UPSTREAM)
def test_we_accept_what_upstream_accepts(name, tmp_path):
    schema, binding = (json.loads((FORMATS / UPSTREAM[each]).read_bytes()) for each in (name, "model-node-binding"))
    compare(name, schema, SAMPLES[name], tmp_path / "mutant.json", binding)


@pytest.mark.parametrize("name", [name for name, kind in DOCUMENTS.items() if issubclass(kind, Document)])
def test_our_schemas_accept_what_we_accept(name, tmp_path):
    schema = schemas()[f"{name}.schema.json"]
    Draft202012Validator.check_schema(schema)
    compare(name, schema, SAMPLES[name], tmp_path / "mutant.json")


def test_the_published_schemas_are_current():
    """If not, run `python -m runtime_host.schemas schemas`."""
    folder = Path(__file__).parents[2] / "schemas"
    assert {file.name: json.loads(file.read_bytes()) for file in folder.iterdir()} == schemas()
