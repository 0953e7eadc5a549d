"""What verification found, kept for as long as the hardware, the driver, the arithmetic and the checks are the same."""

import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runtime_host.spec import Target, cache_folder, source_digest, write_whole

Status = Literal["pass", "fail", "skipped"]
OPAQUE = "It is an Engine of its own, whose kernels the host cannot see."


class Check(BaseModel):
    """One kernel's check, or one whole step's."""

    model_config = ConfigDict(extra="forbid")

    status: Status
    error: float | None = Field(
        default=None, description="As a share of a row's largest value. Null if nothing could be measured."
    )
    tolerance: float | None = None
    invariant: bool | None = Field(
        default=None, description="Whether every row had the same bits however the batch was cut."
    )
    report: str


class Record(BaseModel):
    """A runtime-host verification record, version 1."""

    model_config = ConfigDict(extra="forbid")

    format: Literal["runtime-host-verification"]
    schema_version: Literal[1]
    backend: str
    target: str = Field(description="The instruction set or accelerator, by the backend's name for it.")
    device: str
    driver: str
    arithmetic_id: str
    verifier: str = Field(description="A hash of the checks, the reference and the definitions of the ops.")
    checks: dict[str, Check] = Field(description="By the kernel's kind, shapes and formats.")

    @classmethod
    def of(cls, backend: str, target: Target | None, arithmetic_id: str) -> Self:
        """The stored record, or else an empty one. One that is damaged or of another version counts as absent."""
        record = cls(
            format="runtime-host-verification",
            schema_version=1,
            backend=backend,
            target=target.name if target else "engine",
            device=(target and target.hardware) or processor(),
            driver=(target and target.driver) or f"{platform.system()} {platform.release()}",
            arithmetic_id=arithmetic_id,
            verifier=_verifier(),
            checks={},
        )
        record.checks = record._stored()
        return record

    @property
    def path(self) -> Path:
        identity = xxhash.xxh3_64_hexdigest(self.model_dump_json(exclude={"checks"}).encode())
        return cache_folder() / "records" / re.sub(r"[^\w.-]", "_", f"{self.backend}-{self.target}-{identity}.json")

    def add(self, checks: Mapping[str, Check]) -> None:
        """Keeps what other processes have stored meanwhile. Where it cannot be written, the next start checks again."""
        self.checks |= self._stored() | dict(checks)
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, f"{self.model_dump_json(indent=2)}\n".encode(), mode=0o666)

    def _stored(self) -> dict[str, Check]:
        with suppress(OSError, ValidationError):
            if (stored := self.model_validate_json(self.path.read_bytes())).path == self.path:
                return stored.checks
        return {}


@cache
def processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return f"{platform.machine()} {line.partition(':')[2].strip()}"
    return platform.machine()


@cache
def _verifier() -> str:
    return source_digest(Path(__file__).parents[1], "verify/*.py", "spec/*.py", "executor/sampling.py")
