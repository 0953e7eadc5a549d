"""Writes a new backend's package. Its Device starts as a copy of the reference, so it works from the first minute."""

import re
from pathlib import Path
from string import Template

from runtime_host.routing import discover
from runtime_host.spec import SPEC_VERSION, HostError
from runtime_host.verify import reference

FILES = {
    "pyproject.toml": """\
[build-system]
requires = ["setuptools>=70.1"]
build-backend = "setuptools.build_meta"

[project]
name = "runtime-host-$dashed"
version = "0.1.0"
description = "The $name backend for runtime-host"
readme = "README.md"
requires-python = ">=3.11"
dependencies = ["runtime-host", "numpy"]

[project.optional-dependencies]
dev = ["pytest"]

[project.entry-points.runtime_host]
$name = "runtime_host_$name"

[tool.setuptools.packages.find]
include = ["runtime_host_$name*"]
""",
    "README.md": """\
# runtime-host-$dashed

The `$name` backend for runtime-host. Its kernels are in `runtime_host_$name/device.py`.

```sh
pip install -e '.[dev]'
runtime-host plugins check $name  # or: pytest
runtime-host serve MODEL --backend $name
```
""",
    "runtime_host_$name/__init__.py": '''\
"""The $name backend. Every command imports this module, so heavy imports belong in `targets`."""

from runtime_host.spec import LoadError, Target, hookimpl


class ${Name}Backend:
    name = "$name"
    spec_version = $spec_version
    priority = 0  # Above cpu_amx's 10, it would be chosen without --backend.

    def probe(self):
        """True, or why it cannot run here and what to install."""
        return True

    def targets(self, options):
        options.refuse_gpu_options(self.name)
        if options.threads not in (None, 1):
            raise LoadError(f"$name runs on 1 thread, not {options.threads}.")
        from .device import ${Name}Device

        return [Target("numpy", ${Name}Device)]


@hookimpl
def runtime_host_backends():
    return [${Name}Backend()]
''',
    "tests/test_conformance.py": """\
import pytest


@pytest.mark.conformance("$name")
def test_conformance(conformance):
    conformance()
""",
}


def scaffold(name: str, parent: Path) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise HostError(
            f"{name!r} cannot name a backend. Use lower-case letters, digits and underscores, as in my_npu."
        )
    if any(listing.name == name for listing in discover()):
        raise HostError(f"A backend named {name} is installed already.")
    words = {"name": name, "Name": name.title().replace("_", ""), "dashed": name.replace("_", "-")}
    files = {
        Template(path).substitute(words): Template(text).substitute(words, spec_version=SPEC_VERSION)
        for path, text in FILES.items()
    }
    device = Path(reference.__file__).read_text().partition("\n")[2]
    device = device.replace("ReferenceDevice", f"{words['Name']}Device").replace('"reference/', f'"{name}/')
    files[f"runtime_host_{name}/device.py"] = f'"""The Device of {name}: the core ops in plain NumPy.\n{device}'
    folder = parent / name
    try:
        folder.mkdir(exist_ok=folder.is_dir() and not any(folder.iterdir()))
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
    except OSError as error:
        raise HostError(f"Cannot make {folder}: {error.strerror}. Choose another name or folder.") from error
    return folder
