import os
from functools import partial

import pytest

from runtime_host.verify.reference import ReferenceDevice
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.jit.code import Code
from runtime_host_cuda import CudaBackend
from support.emulation import ISAS, emulating

# Triton reads it as it is imported, which torch may do in any test.
os.environ.setdefault("TRITON_INTERPRET", str(int(CudaBackend().probe() is not True)))

DEVICES = {"reference": ReferenceDevice} | {f"cpu_amx-{isa.name}": partial(CpuDevice, 2, isa) for isa in ISAS}


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """The tests share one cache of compiled kernels, and leave the user's alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNTIME_HOST_HOME", str(tmp_path_factory.mktemp("home")))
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
