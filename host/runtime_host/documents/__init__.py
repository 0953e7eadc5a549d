"""The documents that the host reads and writes: manifests and locks. A bare model's start imports none of it."""

from .bundles import check_bundle, check_files, read_bundle, record_verification
from .manifest import BackendStatus, Bundle, Component, RamBudget
from .reader import DocumentError, Problem

__all__ = [
    "BackendStatus",
    "Bundle",
    "Component",
    "DocumentError",
    "Problem",
    "RamBudget",
    "check_bundle",
    "check_files",
    "read_bundle",
    "record_verification",
]
