"""Open a manifest of either format, hold its files to it, and record a backend's verification in it."""

import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Literal

from .eliza import ElizaManifest
from .files import model_files, sha256_of
from .manifest import Bundle, Component
from .own_manifest import Manifest
from .reader import DocumentError, Json, Problem, Problems, read_json, refuse, shaped, shown, write_json


def read_bundle(file: Path) -> Bundle:
    """A manifest that keeps every rule, and whose paths stay in its folder. Raises DocumentError.

    It reads none of the bundle's files: `check_files` does.
    """
    bundle, problems = _inspect(file)
    refuse(file, problems)
    return bundle


def check_files(bundle: Bundle, components: Iterable[Component]) -> None:
    """Raise DocumentError unless these components' files are the ones that the manifest lists."""
    refuse(bundle.file, _contents(bundle, components))


def check_bundle(file: Path) -> Bundle:
    """Raise DocumentError with all that is wrong with the manifest or with any of its files."""
    bundle, problems = _inspect(file)
    refuse(file, [*problems, *_contents(bundle, bundle.texts + bundle.others)])
    return bundle


def record_verification(
    file: Path,
    backend: str,
    status: Literal["pass", "fail", "skipped"],
    at_commit: str,
    report: str,
    device: str | None = None,
    caveat: str | None = None,
    arithmetic_id: str | None = None,
) -> str:
    """Write a backend's entry in `kernels.verifiedBackends`, and return its key. The rest keeps its values and order.

    The manifest need not keep the rules yet, since a missing pass is one of the things that break them.
    """
    data = read_json(file)
    bundle = _manifest(data, file).bundle(file)
    if (slot := bundle.slot(backend)) is None:
        cause = f"has no entry for {backend}, only for {', '.join(bundle.verified)}"
        raise DocumentError(file, [Problem("kernels.verifiedBackends", cause)])
    entry = {"status": status, "atCommit": at_commit, "report": report, "device": device, "caveat": caveat}
    entry["arithmeticId"] = arithmetic_id if bundle.own else None
    data["kernels"]["verifiedBackends"][slot] = {name: value for name, value in entry.items() if value}
    _manifest(data, file)
    write_json(file, data)
    return slot


def _manifest(data: Json, file: Path) -> Manifest | ElizaManifest:
    if "components" in data or ("format" in data and "files" not in data):
        return shaped(Manifest, data, file)
    if {"tier", "lineage", "kernels", "ramBudgetMb"}.isdisjoint(data):
        cause = "is not a bundle manifest, which has components or a tier. A bare model is named by its folder"
        raise DocumentError(file, [Problem("", cause)])
    return shaped(ElizaManifest, data, file)


def _inspect(file: Path) -> tuple[Bundle, list[Problem]]:
    manifest = _manifest(read_json(file), file)
    bundle = manifest.bundle(file)
    paths = {}
    if isinstance(manifest, Manifest):
        paths = {f"components.{role}": model.path for role, model in manifest.components if model}
    paths |= {entry.place: entry.path for part in bundle.texts + bundle.others for entry in part.files}
    strays = [Problem(f"{place}.path", cause) for place, path in paths.items() if (cause := stray(file.parent, path))]
    return bundle, [*manifest.conditions(), *manifest.rules(), *strays]


def stray(root: Path, path: str) -> str | None:
    """Why a path does not stay in the bundle at `root`, if it does not."""
    if "\\" in path or not path.isprintable():
        return f"should be plain names joined by forward slashes, not {shown(path)}"
    if PureWindowsPath(path).anchor or ".." in path.split("/"):
        return f"{shown(path)} leaves the bundle"
    root, target = Path(os.path.realpath(root)), Path(os.path.realpath(root / path))
    # The hub's cache keeps models--NAME/snapshots/REVISION/ as links into models--NAME/blobs/.
    blobs = [each.parent / "blobs" for each in root.parents if each.match("models--*/snapshots")]
    if not any(target.is_relative_to(home) for home in (root, *blobs)):
        return f"{shown(path)} is a link that leaves the bundle, for {target}"
    return None


def _contents(bundle: Bundle, components: Iterable[Component]) -> Problems:
    root = bundle.file.absolute().parent
    present = []
    for component in components:
        inside = [entry for entry in component.files if not stray(root, entry.path)]
        for entry in inside:
            if os.path.isfile(root / entry.path):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
                present.append(entry)
            else:
                yield Problem(f"{entry.place}.path", f"there is no file {shown(entry.path)} in the bundle")
        model = component.artifact.path
        if model.is_relative_to(root) and not stray(root, model.relative_to(root).as_posix()):
            listed = {root / entry.path for entry in component.files}
            for file in model_files(model) if os.path.exists(model) else [model]:  # noqa: PTH110
                if file not in listed:
                    yield Problem(component.place, f"would load {file.relative_to(root)}, which is not listed")
    for entry, actual in zip(present, sha256_of([root / entry.path for entry in present]), strict=True):
        if actual != entry.sha256:
            yield Problem(f"{entry.place}.sha256", f"does not match {entry.path}, whose hash is {actual}")
