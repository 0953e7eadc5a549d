"""What users get: the sdist, the wheel built from it, and fresh environments outside the checkout.

These download packages and take minutes, so `make test` leaves them to `make test-install`.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from email import message_from_bytes

import pytest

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


@pytest.fixture
def install(tmp_path):
    """Makes an environment with nothing built from source but this project, and gives a Reader who works in it."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    scripts = tmp_path / "venv" / "bin"

    def install(*requirements):
        if not scripts.exists():
            venv.create(scripts.parent, symlinks=True)
            for tool in TOOLS:
                (scripts / tool).symlink_to(shutil.which(tool))
        pip = [sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--only-binary", ":all:", *requirements], env=environment, cwd=tmp_path, check=True)
        return Reader(tmp_path, environment | {"PATH": str(scripts)})

    yield install
    shutil.rmtree(scripts.parent)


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
        address = f"http://127.0.0.1:{reader.port}/v1/chat/completions"
        reply = json.loads(reader.run("curl", "--noproxy", "*", "--json", json.dumps(body), address))
    assert "Paris" in reply["choices"][0]["message"]["content"] and reply["system_fingerprint"].startswith("cpu_amx/")
    assert any(list(install("openai", "anthropic").follow(ROOT / "README.md")))


def test_a_git_url_installs_and_the_hint_for_an_extra_then_works(install):
    reader = install(f"git+{ROOT.as_uri()}")
    assert "Paris" in ask(reader)
    install(backends(reader)["litert"].split("'")[1])
    assert "Hello there." in ask(reader, model=ROOT / "tests/litert/tiny.litertlm", question="Hi")


def test_the_mlx_extra_adds_its_backend(install, wheel, tmp_path):
    from runtime_host.kit.tiny import save_tiny_model

    reader, model = install(f"{wheel}[mlx]"), save_tiny_model(tmp_path / "model")
    assert ask(reader, "--backend", "metal_mlx", model=model) == ask(reader, "--backend", "reference", model=model)
