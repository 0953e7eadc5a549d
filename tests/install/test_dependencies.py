"""What pyproject.toml asks for is what the source imports."""

import ast
import re
import sys
from importlib.metadata import packages_distributions

from support.manual import PROJECT, ROOT

UNNAMED = {"httptools", "python-multipart", "uvloop"}
"""uvicorn and Starlette import these for us."""
BROUGHT = {"flatbuffers", "protobuf", "pydantic-core", "starlette"}
"""Each is part of the interface of a library that we ask for, which decides its version."""
OPTIONAL = {
    "plugins/cuda": "cuda",
    "plugins/litert": "litert",
    "plugins/metal_mlx": "mlx",
    "host/runtime_host/serving/cluster": "ray",
    "host/runtime_host/kit/pytest_plugin.py": "dev",
}


def names(requirements):
    return {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in requirements}


def imported(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_import_is_declared_and_every_dependency_is_used():
    owners, extras, base = packages_distributions(), PROJECT["optional-dependencies"], names(PROJECT["dependencies"])
    used, undeclared = set(UNNAMED), set()
    for file in (*ROOT.glob("host/**/*.py"), *ROOT.glob("plugins/**/*.py")):
        own = names(each for path in OPTIONAL if file.is_relative_to(ROOT / path) for each in extras[OPTIONAL[path]])
        for module in set(imported(file)) - sys.stdlib_module_names:
            if not module.startswith("runtime_host"):
                used |= (found := names(owners.get(module, [module])))
                if not found & (base | own | BROUGHT):
                    undeclared.add((file.name, module))
    assert not undeclared
    assert not base.union(*(names(extras[name]) for name in extras if name != "dev")) - used
