import json
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from runtime_host.cli import main
from runtime_host.cli.stores import history_file
from runtime_host.serving.keys import make_admin_key
from runtime_host.serving.shelf import Shelf
from runtime_host.serving.vault import Vault, vault_file
from runtime_host.spec import cache_save, write_whole
from runtime_host.verify.records import Record

FOREIGN = [
    "notes.txt",
    "cache/apt/pkgcache.bin",
    f"cache/other/{'0' * 32}.bin",
    "cache/weights/mine.safetensors",
    "cache/records/results.json",
    "data/receipts/rent.pdf",
    "elsewhere/precious",
    "hub/models--org--model/snapshots/abc/config.json",
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home that other programs use too, in which each store was written by its own code."""
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for file in [*FOREIGN, f"cache/litert/{'a' * 32}/packed", history_file()]:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("12345")
    (tmp_path / "cache/litert" / ("b" * 32)).symlink_to(tmp_path / "elsewhere")
    cache_save("weights", "key", bytes(2_000_000))
    cache_save("a_plugins_own", "key", b"")
    Record.of("backend", None, "id").add({})
    with closing(Shelf(tmp_path / "cache/state", 1000)) as shelf:
        shelf.write("c" * 64, b"state")
    Vault(vault_file(), 10, 10).close()
    make_admin_key()
    return tmp_path


def storage(*arguments):
    return CliRunner().invoke(main, ["storage", *arguments])


def held():
    return {row["name"] for row in json.loads(storage("--json").stdout)["stores"] if row["files"]}


def files(home):
    return {str(file.relative_to(home)) for file in home.rglob("*") if file.is_file()}


def test_it_shows_our_files_and_the_models(home):
    lines = [line.split() for line in storage().stdout.splitlines()]
    assert ["weights", "2.0", "MB"] in [line[:3] for line in lines] and ["org/model", "5", "bytes"] in lines
    assert held() == {"weights", "a_plugins_own", "records", "state", "litert", "receipts", "history", "admin-key"}


def test_clearing_spares_data_until_it_is_named_and_other_files_always(home):
    before = files(home)
    assert "Would remove weights: 2.0 MB" in storage("clear", "--dry-run").stdout
    assert "hf cache rm model/org/model" in storage("clear", "weights", "org/model").stderr
    assert storage("clear", "..").exit_code == 1 and files(home) == before
    assert storage("clear", "state").stdout == "Removed state: 5 bytes\n"
    storage("clear")
    assert held() == {"receipts", "history", "admin-key"}
    storage("clear", *held())
    assert files(home) == set(FOREIGN) and "nothing to remove" in storage("clear").stdout


@pytest.mark.parametrize("store", ["weights", "records", "state"])
def test_what_a_killed_writer_left_is_cleared(home, store, monkeypatch):
    before = files(home)
    with monkeypatch.context() as patch:
        for step in ("replace", "unlink"):
            patch.setattr(Path, step, lambda *_, **__: None)
        write_whole(home / "cache" / store / "never", b"half")
    [left] = files(home) - before
    storage("clear", store)
    assert left not in files(home)
