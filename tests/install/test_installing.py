"""What users get: the sdist, the wheel built from it, and fresh environments outside the checkout.

These download packages, so `make test` leaves them to `make test-install`, and the slow ones to `make test-extras`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from contextlib import contextmanager
from email import message_from_bytes
from importlib.metadata import version

import pytest

from runtime_host.kit.tiny import save_tiny_model
from support.cluster import PRIVATE, cluster
from support.manual import MODEL, PROJECT, ROOT, Reader

pytestmark = pytest.mark.install

QUESTION = "What is the capital of France?"
TOOLS = "sh", "make", "curl", "cat", "echo"
"""All that an environment finds outside itself. There is no compiler, assembler or linker."""


@pytest.fixture(scope="module")
def tracked():
    listed = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    return {name for name in listed.decode().splitlines() if (ROOT / name).exists()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(built):
    [wheel] = built.glob("*-py3-none-any.whl")
    return wheel


@contextmanager
def fresh(folder):
    """A way to install into a new environment, from wheels alone, which gives a Reader who works in it."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    scripts = folder / "venv" / "bin"
    venv.create(scripts.parent, symlinks=True)
    for tool in TOOLS:
        (scripts / tool).symlink_to(shutil.which(tool))

    def install(*requirements):
        pip = [sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--only-binary", ":all:", *requirements], env=environment, cwd=folder, check=True)
        return Reader(folder, environment | {"PATH": str(scripts)})

    try:
        yield install
    finally:
        shutil.rmtree(scripts.parent)


@pytest.fixture
def install(tmp_path):
    with fresh(tmp_path) as install:
        yield install


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """The last commit is installed. A way to add to it, and its Reader."""
    with fresh(tmp_path_factory.mktemp("git")) as install:
        yield install, install(f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny") / "model")


def fetch(reader, path, *flags):
    return reader.run("curl", "--fail", "--noproxy", "*", *flags, f"http://127.0.0.1:{reader.port}{path}")


def hint(refusal):
    return re.search(r"pip install '(runtime-host\[\w+\])'", refusal)[1]


def backends(reader):
    """Why each cannot run, or None."""
    return {row["name"]: row["reason"] for row in json.loads(reader.run("runtime-host", "plugins", "--json"))}


def ask(reader, *flags, model=MODEL, question=QUESTION):
    return reader.run("runtime-host", "run", model, question, "--temperature", "0", "--max-tokens", "10", *flags)


def test_the_sdist_holds_the_repository_and_nothing_else(built, tracked):
    with tarfile.open(*built.glob("*.tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names == {name for name in tracked if not name.startswith(".ci/")} | {"PKG-INFO"}


def test_the_wheel_holds_every_file_of_the_packages_and_is_typed(wheel, tracked):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = [name for name in tracked if name.startswith(("host/", "plugins/"))]
    assert names == {name[name.index("runtime_host") :] for name in sources}
    assert {name.partition("/")[0] + "/py.typed" for name in names} <= names


def test_the_wheel_has_its_licence_and_its_metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        facts = zipfile.Path(archive, f"runtime_host-{PROJECT['version']}.dist-info/")
        metadata = message_from_bytes((facts / "METADATA").read_bytes())
        assert {file.name for file in (facts / "licenses").iterdir()} == {"LICENSE", "NOTICE"}
    assert metadata["License-Expression"] == "Apache-2.0"
    assert all(metadata[field] for field in ("Summary", "Author", "Keywords", "Requires-Python", "Classifier"))
    assert f"## {metadata['Version']}" in (ROOT / "CHANGELOG.md").read_text()


def test_the_base_install_follows_the_readme_without_torch_or_a_compiler(install, wheel):
    reader = install(wheel)
    absent = "import importlib.util as u; print(*filter(u.find_spec, ('torch', 'triton', 'mlx', 'ray', 'litert_lm')))"
    assert not reader.run("python", "-c", absent).strip()
    found = backends(reader)
    assert found["cpu_amx"] is None and found["cuda"]
    assert "runtime-host[mlx]" in found["metal_mlx"] and "runtime-host[litert]" in found["litert"]
    with reader.serving(MODEL):
        body = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 10}
        reply = json.loads(fetch(reader, "/v1/chat/completions", "--json", json.dumps(body)))
        files = re.findall(r'(?:src|href)="/?([\w/.-]+\.(?:js|css))"', fetch(reader, "/"))
        assert files and all(fetch(reader, f"/{file}") for file in files)
    assert "Paris" in reply["choices"][0]["message"]["content"] and reply["system_fingerprint"].startswith("cpu_amx/")
    assert any(list(install("openai", "anthropic").follow(ROOT / "README.md")))


@pytest.mark.extras
def test_a_git_url_installs(from_git):
    assert "Paris" in ask(from_git[1])


@pytest.mark.extras
def test_the_litert_extra_adds_its_backend(from_git):
    install, reader = from_git
    install(hint(backends(reader)["litert"]))
    assert "Hello there." in ask(reader, model=ROOT / "tests/litert/tiny.litertlm", question="Hi")


@pytest.mark.extras
def test_the_mlx_extra_adds_its_backend(from_git, tiny):
    install, reader = from_git
    install(hint(backends(reader)["metal_mlx"]))
    assert ask(reader, "--backend", "metal_mlx", model=tiny) == ask(reader, "--backend", "reference", model=tiny)


@pytest.mark.extras
def test_the_ray_extra_adds_replicas(from_git, tiny):
    install, reader = from_git
    install(hint(reader.run("sh", "-c", f"! runtime-host serve {tiny} --port 0 --ray auto 2>&1")))
    reader.environment |= PRIVATE
    with (
        cluster(reader.environment, python="python") as ray,
        reader.serving(str(tiny), "--ray", ray.address, "--replicas", "2"),
    ):
        assert json.loads(fetch(reader, "/v1/completions", "--json", '{"prompt": "a", "max_tokens": 2}'))["choices"]


@pytest.mark.extras
def test_the_cuda_extra_brings_all_that_its_kernels_import(from_git):
    """With the tests' own torch, which may be a CPU build. Running them needs a GPU."""
    install, reader = from_git
    importing = "python -c 'import runtime_host_cuda.device, runtime_host_cuda.gpu'"
    assert "ModuleNotFoundError" in reader.run("sh", "-c", f"! {importing} 2>&1")
    install("runtime-host[cuda]", f"torch=={version('torch').partition('+')[0]}")
    reader.run("sh", "-c", importing)
