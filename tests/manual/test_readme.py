"""The README works as written. tests/install follows it again, in an environment that has only the wheel."""

import os
import sys
from pathlib import Path

from support.manual import ROOT, Reader


def test_the_commands_and_the_python_run(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    assert any(list(Reader(tmp_path, os.environ | {"PATH": path}).follow(ROOT / "README.md")))
