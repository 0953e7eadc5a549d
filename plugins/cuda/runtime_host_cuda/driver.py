"""Asks NVIDIA's driver which GPUs there are, without importing torch."""

import ctypes
import uuid
from typing import NamedTuple

from runtime_host.spec import LoadError

LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100
_MAJOR, _MINOR = 75, 76
"""The driver's numbers for the two halves of the compute capability."""


class Card(NamedTuple):
    number: int
    """Among those that CUDA_VISIBLE_DEVICES leaves, as in torch."""
    name: str
    uuid: str
    capability: tuple[int, int]
    memory: int


class Driver(NamedTuple):
    version: tuple[int, int]
    """The latest CUDA that it runs."""
    cards: list[Card]


def survey() -> Driver:
    """Raises LoadError if there is no driver, or no GPU."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        raise LoadError(f"There is no NVIDIA driver ({LIBRARY}). On Linux with an NVIDIA GPU, install one.") from None

    def call(function: str, *arguments: object) -> None:
        if (status := getattr(library, function)(*arguments)) == _NO_DEVICE:
            raise LoadError("The NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
        if status:
            raise LoadError(f"The NVIDIA driver failed {function} with CUDA error {status}. Check nvidia-smi.")

    def number(function: str, *arguments: int) -> int:
        answer = ctypes.c_size_t() if "Mem" in function else ctypes.c_int()
        call(function, ctypes.pointer(answer), *arguments)
        return answer.value

    def card(index: int) -> Card:
        device, name, identity = number("cuDeviceGet", index), *map(ctypes.create_string_buffer, (256, 16))
        call("cuDeviceGetName", name, len(name), device)
        call("cuDeviceGetUuid_v2", identity, device)
        major, minor = (number("cuDeviceGetAttribute", half, device) for half in (_MAJOR, _MINOR))
        memory = number("cuDeviceTotalMem_v2", device)
        return Card(index, name.value.decode(), f"GPU-{uuid.UUID(bytes=identity.raw)}", (major, minor), memory)

    call("cuInit", 0)
    major, minor = divmod(number("cuDriverGetVersion") // 10, 100)
    return Driver((major, minor), [card(index) for index in range(number("cuDeviceGetCount"))])
