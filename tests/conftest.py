import atexit
import gc
import os
import sys
from functools import partial

import pytest

# Read as NumPy and torch are imported. Their idle threads would spin against the kernels, and against other tests.
os.environ["OMP_NUM_THREADS"] = "1"

from runtime_host.verify.reference import ReferenceDevice
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.jit.code import Code
from runtime_host_cuda import CudaBackend
from support.emulation import ISAS, emulating

# Triton reads it as it is imported, which torch may do in any test.
os.environ.setdefault("TRITON_INTERPRET", str(int(CudaBackend().probe() is not True)))
# Hundreds of processes import the same source, so it is compiled once.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

SHARED = "kernels", "records", "weights", "digests", "openings"
"""The parts of the cache that tests on different cores have in common, as servers on one machine do."""
DEVICES = {"reference": ReferenceDevice} | {f"cpu_amx-{isa.name}": partial(CpuDevice, 2, isa) for isa in ISAS}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The objects that torch and transformers import are kept out of the garbage collector's rounds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    """Triton would report what is frozen as leaked. Commands that ran in this process have asked to freeze at exit."""
    atexit.unregister(gc.freeze)
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory, worker_id):
    """The tests compile and verify each kernel once, and leave the user's cache alone."""
    folder, run = tmp_path_factory.mktemp("home"), tmp_path_factory.getbasetemp()
    (folder / "cache").mkdir()
    for kind in SHARED:
        (common := (run if worker_id == "master" else run.parent) / "cache" / kind).mkdir(parents=True, exist_ok=True)
        (folder / "cache" / kind).symlink_to(common)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNTIME_HOST_HOME", str(folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def emulation():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Code, "intrinsic", emulating())
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    """Each Device in turn, newly opened: the reference, and cpu_amx in every instruction set, real or emulated."""
    opened = DEVICES[request.param]()
    yield opened
    opened.close()
