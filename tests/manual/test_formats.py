"""docs/formats.md names every place, schema and version."""

import pytest

from runtime_host.cli.stores import CACHES, DATA, history_file
from runtime_host.documents import receipts
from runtime_host.executor import snapshots
from runtime_host.serving import ledger
from runtime_host.serving.vault import vault_file
from runtime_host.spec import cache, data_folder
from support.manual import ROOT

PAGE = (ROOT / "docs/formats.md").read_text()


def test_every_store_and_every_schema_is_there():
    places = [*CACHES, *(folder for _, folder, _ in DATA.values() if folder)]
    places += [file.relative_to(data_folder()) for file in (vault_file(), history_file())]
    assert not [place for place in places if f"| `{place}" not in PAGE]
    assert not [file.name for file in (ROOT / "schemas").glob("*.json") if f"/{file.name})" not in PAGE]


@pytest.mark.parametrize(
    ("row", "version"),
    [
        ("`state`", snapshots._TAG.decode()),
        ("`weights`", cache._TAG.decode()),
        ("`admission.sqlite3`", f"| {ledger.VERSION}, "),
        ("[receipt]", receipts.VERSION),
    ],
)
def test_the_versions_are_those_of_the_code(row, version):
    [line] = [line for line in PAGE.splitlines() if line.startswith(f"| {row}")]
    assert version in line
