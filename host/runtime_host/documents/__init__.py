"""The documents that the host reads and writes: manifests and locks. A bare model's start imports none of it."""

from .bundles import check_bundle, check_files, read_bundle, record_verification
from .files import is_later_shard
from .hitch import HitchLock
from .locking import Terms
from .locks import (
    AnyLock,
    create_lock,
    model_drift,
    model_manifest,
    node_drift,
    read_lock,
    read_lock_document,
    runtime_drift,
    runtime_mismatch,
)
from .manifest import BackendStatus, Bundle, Component, RamBudget
from .packing import create_bundle
from .reader import DocumentError, Problem, json_bytes, refuse

__all__ = [
    "AnyLock",
    "BackendStatus",
    "Bundle",
    "Component",
    "DocumentError",
    "HitchLock",
    "Problem",
    "RamBudget",
    "Terms",
    "check_bundle",
    "check_files",
    "create_bundle",
    "create_lock",
    "is_later_shard",
    "json_bytes",
    "model_drift",
    "model_manifest",
    "node_drift",
    "read_bundle",
    "read_lock",
    "read_lock_document",
    "record_verification",
    "refuse",
    "runtime_drift",
    "runtime_mismatch",
]
