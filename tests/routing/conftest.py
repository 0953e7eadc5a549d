import os
import sys

import pytest
import torch
from click.testing import CliRunner

from runtime_host.cli import main
from runtime_host.kit.tiny import save_tiny_model
from support.faulty import plant


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Call it with the targets of the backend "faulty". No other test's records count."""
    plant(tmp_path / "site", monkeypatch)
    monkeypatch.setenv("FAULTY_VERSION", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return lambda targets: monkeypatch.setenv("FAULTY_TARGETS", targets)


@pytest.fixture
def cli():

    def invoke(*arguments):
        with pytest.MonkeyPatch.context() as patch:  # A command shuts torch out of its process, which is ours here.
            patch.setitem(sys.modules, "torch", torch)
            return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return invoke
