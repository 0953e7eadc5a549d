"""The backend for NVIDIA GPUs: Triton kernels, with torch for memory and CUDA graphs."""

import re
from collections.abc import Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from runtime_host.spec import Backend, Capability, Device, LoadError, Options, Target, hookimpl

from .driver import Card, Driver, survey

OLDEST_GPU = (8, 0)
OLDEST_PACKAGES = {"torch": (2, 11), "triton": (3, 6)}
HONOURED = "mem_fraction_static", "cuda_graph", "overlap_schedule", "device_constraint"
INSTALL = "pip install 'runtime-host[cuda]'"


class CudaBackend:
    name = "cuda"
    spec_version = 1
    priority = 30

    def probe(self) -> Capability:
        try:
            driver = survey()
            _usable(driver.cards)
            _check_packages(driver)
        except LoadError as error:
            return str(error)
        return True

    def targets(self, options: Options) -> Sequence[Target]:
        options.refuse_gpu_options(self.name, *HONOURED)
        driver = survey()
        version = "CUDA {}.{}".format(*driver.version)
        return [
            Target(f"gpu{card.number}", partial(_open, card, options), card.name, version)
            for card in _usable(_named(driver.cards, options.device_constraint))
        ]


def _open(card: Card, options: Options) -> Device:
    from .device import CudaDevice
    from .gpu import Gpu

    return CudaDevice(Gpu(card.number), options)


def _named(cards: list[Card], constraint: str | None) -> list[Card]:
    if constraint is None:
        return cards
    wanted = re.sub("^(gpu|mig)-", "", constraint.lower())
    if named := [card for card in cards if wanted in (str(card.number), card.uuid.removeprefix("GPU-"))]:
        return named
    here = ", ".join(f"{card.number} ({card.uuid})" for card in cards)
    raise LoadError(f"No GPU matches device_constraint={constraint!r}. The GPUs here: {here}.")


def _usable(cards: list[Card]) -> list[Card]:
    """The one with the most memory first."""
    if usable := [card for card in cards if card.capability >= OLDEST_GPU]:
        return sorted(usable, key=lambda card: -card.memory)
    found = ", ".join("{} has {}.{}".format(card.name, *card.capability) for card in cards) or "there is none"
    raise LoadError("It needs a GPU of compute capability {}.{} or more, and {}.".format(*OLDEST_GPU, found))


def _check_packages(driver: Driver) -> None:
    for name, oldest in OLDEST_PACKAGES.items():
        try:
            version = distribution(name).version
        except PackageNotFoundError:
            raise LoadError(f"{name} is not installed: {INSTALL}") from None
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            raise LoadError("It needs {} {}.{} or later, not {}: {}".format(name, *oldest, version, INSTALL))
    facts = Path(str(distribution("torch").locate_file("torch/version.py"))).read_text()
    if not (built := re.search(r"^cuda\b.*= *['\"](\d+)", facts, re.MULTILINE)):
        raise LoadError(f"This torch was built without CUDA: pip uninstall torch, then {INSTALL}")
    if int(built[1]) > driver.version[0]:
        raise LoadError(
            f"This torch needs CUDA {built[1]}, and the driver runs CUDA {driver.version[0]}. "
            "Upgrade the driver, or install a torch that was built for it."
        )


@hookimpl
def runtime_host_backends() -> Sequence[Backend]:
    return [CudaBackend()]
