"""Choosing a GPU, against a made-up driver and made-up installs."""

import ctypes
import subprocess
import sys
from importlib.metadata import PathDistribution

import pytest

import runtime_host_cuda
from runtime_host.spec import LoadError, Options
from runtime_host_cuda import CudaBackend, driver

CARDS = [("T4", (7, 5), 16), ("RTX 4090", (8, 9), 24), ("H100", (9, 0), 80)]
SECOND = "GPU-01010101-0101-0101-0101-010101010101"


class Library:
    """The driver's functions, each of which writes through its first argument."""

    def __init__(self, cards, status, version):
        self.cuInit = lambda flags: status
        self.cuDriverGetVersion = self._number(lambda: version)
        self.cuDeviceGetCount = self._number(lambda: len(cards))
        self.cuDeviceGet = self._number(lambda index: index)
        self.cuDeviceGetAttribute = self._number(lambda half, card: cards[card][1][{75: 0, 76: 1}[half]])
        self.cuDeviceTotalMem_v2 = self._number(lambda card: cards[card][2] << 30)
        self.cuDeviceGetName = lambda name, size, card: setattr(name, "value", cards[card][0].encode())
        self.cuDeviceGetUuid_v2 = lambda identity, card: setattr(identity, "raw", bytes([card] * 16))

    def _number(self, answer):
        return lambda pointer, *arguments: setattr(pointer.contents, "value", answer(*arguments))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def build(cards=CARDS, status=0, version=13000, torch="2.11.0+cu130", triton="3.6.0", built="'13.0'"):
        monkeypatch.setattr(ctypes, "CDLL", lambda name: Library(cards, status, version))
        for name, release in {"torch": torch, "triton": triton}.items():
            if release:
                (folder := tmp_path / f"{name}-{release}.dist-info").mkdir()
                (folder / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/version.py").write_text(f"debug = False\ncuda: Optional[str] = {built}\nhip = None\n")

        def distribution(name):
            for found in PathDistribution.discover(name=name, path=[str(tmp_path)]):
                return found
            raise runtime_host_cuda.PackageNotFoundError(name)

        monkeypatch.setattr(runtime_host_cuda, "distribution", distribution)
        return CudaBackend()

    return build


def test_with_no_driver_it_says_so_and_imports_nothing_heavy():
    script = (
        "import sys, runtime_host_cuda as cuda; cuda.driver.LIBRARY = 'libabsent.so.1';"
        "print(cuda.CudaBackend().probe(), {'torch', 'triton'} & set(sys.modules))"
    )
    answer = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert answer.startswith("There is no NVIDIA driver") and answer.endswith(" set()\n")


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"status": 100}, "sees no GPU"),
        ({"status": 803}, "cuInit with CUDA error 803"),
        ({"cards": CARDS[:1]}, "8.0 or more, and T4 has 7.5"),
        ({"torch": None}, "torch is not installed: pip install 'runtime-host[cuda]'"),
        ({"triton": None}, "triton is not installed"),
        ({"torch": "2.9.1"}, "torch 2.11 or later, not 2.9.1"),
        ({"built": "None"}, "built without CUDA"),
        ({"version": 12080}, "needs CUDA 13, and the driver runs CUDA 12"),
    ],
)
def test_the_probe_names_what_is_missing(machine, facts, reason):
    assert reason in machine(**facts).probe()


def test_the_largest_usable_gpu_comes_first(machine):
    backend = machine()
    assert backend.probe() is True
    assert driver.survey().cards[1] == (1, "RTX 4090", SECOND, (8, 9), 24 << 30)
    targets = [(target.name, target.hardware, target.driver) for target in backend.targets(Options())]
    assert targets == [("gpu2", "H100", "CUDA 13.0"), ("gpu1", "RTX 4090", "CUDA 13.0")]


@pytest.mark.parametrize("constraint", ["1", SECOND, SECOND[4:]])
def test_a_constraint_leaves_one_gpu(machine, constraint):
    assert [target.name for target in machine().targets(Options(device_constraint=constraint))] == ["gpu1"]


@pytest.mark.parametrize(("constraint", "reason"), [("GPU-0000", f"here: .*{SECOND}"), ("0", "T4 has 7.5")])
def test_a_constraint_is_never_replaced_by_another_gpu(machine, constraint, reason):
    with pytest.raises(LoadError, match=reason):
        machine().targets(Options(device_constraint=constraint))
