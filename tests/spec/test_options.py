import pytest

from runtime_host.spec import LoadError, Options
from runtime_host.verify.plugin import ReferenceBackend
from runtime_host_cpu_amx import CpuBackend

ASKED = {"mem_fraction_static": 0.8, "cuda_graph": True, "overlap_schedule": True, "device_constraint": "GPU-0"}


@pytest.mark.parametrize("backend", [CpuBackend(), ReferenceBackend()], ids=lambda backend: backend.name)
@pytest.mark.parametrize("name", ASKED)
def test_a_backend_with_no_gpu_refuses_the_options_for_one(backend, name):
    with pytest.raises(LoadError, match=f"{backend.name} cannot honour {name}="):
        backend.targets(Options(**{name: ASKED[name]}))


def test_what_is_off_or_honoured_is_not_refused():
    options = Options(cuda_graph=False, overlap_schedule=True, device_constraint="0")
    with pytest.raises(LoadError, match="device_constraint"):
        options.refuse_gpu_options("mine", "overlap_schedule")


@pytest.mark.parametrize("fraction", [0, -0.1, 1.01, float("nan")])
def test_a_share_of_memory_must_be_a_share(fraction):
    with pytest.raises(LoadError, match="above 0 and at most 1"):
        Options(mem_fraction_static=fraction)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"threads": -1}, "threads must be a whole number above 0, not -1."),
        ({"max_lanes": 0}, "max_lanes must be a whole number above 0, not 0."),
        ({"cache_disk": "1GB"}, "cache_disk must be a whole number above 0, not '1GB'."),
        ({"quantize": "q5_0"}, "quantize must be one of q8_0, q4_0, not 'q5_0'."),
        ({"kv_cache": "fp8"}, "kv_cache must be one of f32, f16, bf16, q8_0, "),
    ],
)
def test_a_value_from_python_is_held_to_what_its_flag_takes(given, cause):
    """Or a kernel's check would fail of it, and that failure would be remembered."""
    with pytest.raises(LoadError, match=cause):
        Options(**given)
