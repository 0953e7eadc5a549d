"""Packed weights are cached on disk, under their files' digests."""

import hashlib
import os
import time
from contextlib import closing

import pytest

from runtime_host.models import digests, load_model, shards
from runtime_host.scheduler import Job
from runtime_host.spec import Generation, LoadError, cache_load, cache_save
from support.engines import Driver, cpu_engine
from support.tiny_models import save_tiny_model


def vectors_only(file, name, read=shards._read):
    assert "norm" in name, "a matrix was read again"
    return read(file, name)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    return tmp_path / "cache"


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_cached_weights_are_used_unless_damaged_or_outdated(tmp_path, cache, monkeypatch, quantize):
    def reply(folder):
        with closing(Driver(cpu_engine(folder, quantize=quantize))) as engine:
            return engine.alone(Job(0, [1, 2, 3], Generation(5, alternatives=1)))

    folder = save_tiny_model(tmp_path / "model", dtype="bfloat16")
    expected = reply(folder)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "_read", vectors_only)
        patch.delattr(hashlib, "file_digest")
        assert reply(folder) == expected

    for number, file in enumerate((cache / "weights").iterdir()):
        content = file.read_bytes()
        file.write_bytes(content[:-1] if number % 2 else content[:500] + b"x" * 64 + content[564:])
    assert reply(folder) == expected

    weights, other = folder / "model.safetensors", save_tiny_model(tmp_path / "other", dtype="bfloat16", seed=1)
    before = weights.stat()
    weights.write_bytes((other / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = reply(folder)
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path / "elsewhere"))
    assert changed == reply(other) != expected


def test_a_file_that_changes_during_the_load_fails_it(tmp_path):
    model = load_model(save_tiny_model(tmp_path))
    save_tiny_model(tmp_path, seed=1)
    with pytest.raises(LoadError, match="changed while it was being loaded"):
        model.decoder.outputs["logits"].weight.read()


def test_files_unused_for_a_month_are_removed(cache):
    (cache / "things").mkdir(parents=True)
    for name, days in (("old", 31), ("recent", 29)):
        (cache / "things" / name).touch()
        os.utime(cache / "things" / name, (time.time() - days * 86400,) * 2)
    cache_save("things", "key", b"content")
    assert cache_load("things", "key") == b"content"
    assert sorted(len(file.name) for file in (cache / "things").iterdir()) == [len("recent"), 32 + len(".bin")]
