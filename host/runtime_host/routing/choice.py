"""Which backends could run a model, from what is known before any is opened."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from runtime_host.spec import Artifact, Backend, LoadError

from .plugins import Listing

if TYPE_CHECKING:
    from runtime_host.documents import Bundle


class Refused(LoadError):
    """Every backend has been ruled out."""


def subject(backend: str, target: str | None) -> str:
    return f"{backend} ({target})" if target else backend


class Objection(NamedTuple):
    """Why a backend, or one of its targets, does not run a model."""

    backend: str
    reason: str
    remedy: str | None = None
    """A command, in which MODEL stands for the model."""
    target: str | None = None
    surprising: bool = False
    """Whether it would have been chosen, so that the user should hear of it."""


def by_name(backend: str) -> str:
    return f"runtime-host serve MODEL --backend {backend}"


def named(listings: Sequence[Listing], name: str | None) -> list[Listing]:
    """The backend of this name, or with no name, all."""
    found = [listing for listing in listings if name in (None, listing.name)]
    if name is not None and not found:
        raise LoadError(f"No backend is named {name}. Installed: {', '.join(each.name for each in listings)}.")
    return found


def screen(
    listings: Sequence[Listing], artifact: Artifact | None, name: str | None, bundle: "Bundle | None" = None
) -> Iterator[Listing | Objection]:
    """Each backend in turn, or what rules it out. A backend that is named is never replaced by another."""
    kind = artifact and artifact.runtime_class
    contested = not kind or any(kind in listing.runtime_classes and listing.priority >= 0 for listing in listings)
    for listing in named(listings, name):
        it, listed = listing.name, bundle and bundle.status(listing.name)
        if listing.backend is None:
            yield Objection(it, listing.error, f"pip install --upgrade {listing.distribution}")
        elif kind and kind not in listing.runtime_classes:
            yield Objection(it, f"It does not read {kind} models.")
        elif (verdict := listing.probe()) is not True:
            yield Objection(
                it, verdict, command[0] if (command := re.search("pip install [^`]*[^`.]", verdict)) else None
            )
        elif listing.priority < 0 and contested and not name:
            yield Objection(it, "It runs only when named with --backend.", by_name(it))
        elif listed and listed.status == "fail" and not name:
            reason = f"The manifest says that it failed verification ({listed.report}). Name it to run it all the same."
            yield Objection(it, reason, f"runtime-host verify MODEL --backend {it} --write", surprising=True)
        else:
            yield listing


def choose_backend(listings: Sequence[Listing], artifact: Artifact, name: str | None = None) -> Backend:
    """The backend that would be tried first."""
    objections = []
    for each in screen(listings, artifact, name):
        if isinstance(each, Objection):
            objections.append(each)
        elif each.backend:
            return each.backend
    raise refusal(artifact, name, objections)


def refusal(artifact: Artifact, name: str | None, objections: Sequence[Objection]) -> Refused:
    reasons = [
        f"{subject(each.backend, each.target)}: {each.reason}"
        for each in sorted(objections, key=lambda each: not each.surprising)
    ]
    return Refused(" ".join([f"No backend can run {artifact.path}." if name is None else "Cannot use", *reasons]))
