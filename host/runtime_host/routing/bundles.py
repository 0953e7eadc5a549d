"""What to load for a MODEL that may be a bundle's manifest."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from runtime_host.spec import Artifact, LoadError, Strategy

from .choice import choose_backend
from .plugins import discover
from .resolve import path_of, resolve

if TYPE_CHECKING:
    from runtime_host.documents import Bundle, Component

DRAFT_WORDS = {
    "off": None,
    "auto": Strategy("auto"),
    "lookup": Strategy("prompt_lookup"),
    "self": Strategy("self_draft"),
}
"""Any other value of `--draft` is a model."""


class Selection(NamedTuple):
    artifact: Artifact
    bundle: "Bundle | None" = None
    drafter: Artifact | None = None
    notices: tuple[str, ...] = ()
    """What the bundle holds and is not loaded, or could not be checked."""

    def drafting(self, draft: str) -> tuple[Strategy | None, bool]:
        """What `--draft` asks for, and whether to do without its draft model if that cannot run."""
        if self.drafter:
            return Strategy("draft_model", self.drafter), not (self.bundle and self.bundle.own)
        return DRAFT_WORDS[draft] if draft in DRAFT_WORDS else Strategy("draft_model", resolve(draft)), False


def select(model: str, backend: str | None = None, with_drafter: bool = False) -> Selection:
    """A bundle's files are held to their hashes if they are to be loaded. The others need not even be there."""
    file = path_of(model)
    if file.suffix.lower() != ".json" or file.is_dir():
        return Selection(resolve(model))

    from runtime_host.documents import check_files, read_bundle

    bundle = read_bundle(file)
    text = _variant(bundle, backend)
    drafter = next((part for part in bundle.others if with_drafter and part.role == "drafter"), None)
    check_files(bundle, filter(None, (text, drafter)))
    notices = list(bundle.notices)
    if idle := [f"{part.role} ({part.artifact.path.name})" for part in bundle.others if part.role != "drafter"]:
        notices.append(f"Not loaded, since only a bundle's text model and drafter are served: {', '.join(idle)}.")
    return Selection(text.artifact, bundle, drafter.artifact if drafter else None, tuple(notices))


def _variant(bundle: "Bundle", backend: str | None) -> "Component":
    """Of the text models that are there, the one for the best backend, and then that with the longest context."""
    texts = [text for text in bundle.texts if os.access(text.artifact.path, os.F_OK)] or bundle.texts
    priorities: dict[Component, int] = {}
    if len({text.artifact.runtime_class for text in texts}) > 1:
        listings = discover()
        for text in texts:
            with suppress(LoadError):
                priorities[text] = choose_backend(listings, text.artifact, backend).priority
    return max(priorities, key=priorities.__getitem__, default=texts[0])
