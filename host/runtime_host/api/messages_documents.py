"""Anthropic's `document` and `search_result` blocks, as text that the model can tell from the rest of its turn."""

from collections.abc import Callable, Sequence
from typing import Any

from runtime_host.chat import Checked
from runtime_host.chat.images import Image

from .field_aliases import refuse
from .http import Json
from .translating import Typed, texts_of, unsupported, within


class Document(Checked):
    source: Json
    title: str = ""
    context: str = ""


class PlainText(Checked):
    data: str


class SearchResult(Checked):
    source: str
    title: str
    content: Any


def document(block: Json, image: Callable[[Json], Image]) -> list[str | Image]:
    given = Document.parse(block)
    content: Sequence[str | Image]
    with within("source"):
        match Typed.parse(given.source).type:
            case "text":
                content = [PlainText.parse(given.source).data]
            case "content":
                content = texts_of(given.source.get("content"), "content", image=image)
            case kind:
                raise unsupported("a document source", kind, "Send the document's text, as a source of type 'text'.")
    return _tagged(block, "document", {"title": given.title, "context": given.context}, content)


def search_result(block: Json) -> list[str | Image]:
    given = SearchResult.parse(block)
    content: Sequence[str] = texts_of(given.content, "content")
    return _tagged(block, "search_result", {"title": given.title, "source": given.source}, content)


def _tagged(block: Json, tag: str, facts: dict[str, str], content: Sequence[str | Image]) -> list[str | Image]:
    refuse(block, {"citations.enabled": (False,)})
    return [f"<{tag}>", *(f"<{name}>{text}</{name}>" for name, text in facts.items() if text), *content, f"</{tag}>"]
