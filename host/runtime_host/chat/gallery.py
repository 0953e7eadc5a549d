"""A request's images as tiles, and their places in its prompt."""

import asyncio
import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from itertools import chain
from typing import NamedTuple

from cachetools import LRUCache
from tokenizers import Tokenizer

from runtime_host.serving import Unavailable, Worker
from runtime_host.spec import Media, Tiling

from .checked import RequestError
from .controls import Controls
from .images import DATA_URL, MARK, Image
from .request import Request

CACHE_BYTES = 128 << 20
QUEUED_BYTES = 1 << 30
"""A file of a kilobyte may become many megabytes of tiles, which wait with their job."""
URL_ESCAPES = {"%2B": "+", "%2F": "/", "%3D": "=", "%0A": "", "%0D": "", "%20": ""}
"""All that percent-encoding makes of base64. `unquote` would need many times the image's size in memory."""


class Picture(NamedTuple):
    tiling: Tiling
    tiles: Sequence[Media] = ()


Pictures = Mapping[str, Picture]
"""By their images' marks."""


class Gallery:
    """Each turn of a conversation sends its images again, so the latest are kept, by the hash of their files."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._kept: LRUCache[tuple[str, str, bool, bytes], Picture] = LRUCache(CACHE_BYTES, _size)
        self._decoding = asyncio.Lock()
        """One request at a time, since a small file may hold hundreds of megabytes of pixels."""

    async def pictures(self, request: Request, cut: bool) -> Pictures:
        """Without `cut`, they need have no tiles. With it, it stops at the image that overfills the context."""
        info, found, rows = self._worker.wait().info, dict[str, Picture](), 0
        if request.images and (reason := info.capability("images")) is not True:
            raise RequestError(f"The messages have an image. {reason}", "messages", "unsupported_value")
        async with AsyncExitStack() as stack:
            turn = False
            for number, image in enumerate(request.images, 1):
                with _blaming(number):
                    source, digest = await asyncio.to_thread(_content, image.source)
                    key = request.tenant, request.cache_salt, image.brief, digest
                    if key not in self._kept and not turn:
                        await stack.enter_async_context(self._decoding)
                        turn = True
                    picture = self._kept.get(key) or await self._made(source, image, request.priority, cut)
                if digest and 0 < _size(picture) <= CACHE_BYTES:
                    self._kept[key] = picture
                found[image.mark] = picture
                if (rows := rows + sum(tile.rows for tile in picture.tiles)) > info.context and cut:
                    raise too_long(f"at least {rows}", info.context, "messages")
        return found

    async def _made(self, source: object, image: Image, priority: int, cut: bool) -> Picture:
        from . import pixels

        if cut:
            self._check_room(priority)
        decoded = await asyncio.to_thread(pixels.decode, source)
        tiling = await self._worker.call("media_probe", decoded.size, image.brief)
        return Picture(tiling, await asyncio.to_thread(pixels.cut, decoded, tiling) if cut else ())

    def _check_room(self, priority: int) -> None:
        self._worker.check_room(priority)
        queued = {id(tile): len(tile.pixels) for job in self._worker.jobs for _, tile in job.tiles}
        if sum(queued.values()) > QUEUED_BYTES:
            raise Unavailable(
                f"Too many images are waiting for {self._worker.model}. Try again soon.", "queue_full", 429, 30
            )


def too_long(tokens: str, context: int, param: str) -> RequestError:
    message = f"The prompt has {tokens} tokens, and the context holds {context} with the reply."
    return RequestError(message, param, "context_length_exceeded")


def expanded(text: str, pictures: Pictures, tokenizer: Tokenizer, controls: Controls) -> tuple[str, list[Picture]]:
    """With each image's text in place of the image token that the template wrote before its mark, or of the mark.

    Any other spelling of that token is someone's text. Also returns the pictures, in the order of the prompt.
    """
    *pieces, last = MARK.split(text)
    if set(marks := pieces[1::2]) != set(pictures):
        raise RequestError("The chat template leaves out one of these images. Put it in a user's message.", "messages")
    spelling, whole = tokenizer.id_to_token(pictures[marks[0]].tiling.token) or "", list[str]()

    def plain(text: str) -> str:
        return text.replace(spelling, controls.defuse(spelling))

    for piece, mark in zip(pieces[::2], marks, strict=True):
        before, *after = piece.rsplit(spelling, 1)
        whole += plain(before), pictures[mark].tiling.text, *after
    return "".join([*whole, plain(last)]), [pictures[mark] for mark in marks]


def with_stand_ins(tokens: list[int], pictures: Sequence[Picture]) -> tuple[list[int], list[tuple[int, Media]]]:
    """Also returns each tile, with the place where its stand-ins begin. `pictures` are in the order of the prompt."""
    tiles = [*chain.from_iterable(picture.tiles for picture in pictures)]
    places = [at for at, token in enumerate(tokens) if token == pictures[0].tiling.token]
    if len(places) != (rows := sum(tile.rows for tile in tiles)):
        message = f"The images have {rows} rows, and the tokenizer gives the prompt {len(places)} places for them."
        raise RequestError(message, "messages")
    tokens, placed, left = [*tokens], [], iter(places)
    for tile in tiles:
        own = [*zip(tile.stand_ins, left, strict=False)]
        placed.append((own[0][1], tile))
        for stand_in, at in own:
            tokens[at] = stand_in
    return tokens, placed


@contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RequestError(f"Image {number} cannot be read: {error}.", "messages", "invalid_image") from None


def _content(source: object) -> tuple[object, bytes]:
    """One of Pillow's images has no hash, since its owner may change it."""
    if isinstance(source, str):
        if header := DATA_URL.match(source):  # Clients put a whole data URL where only its data belongs.
            source = source[header.end() :]
        for escape, character in URL_ESCAPES.items() if "%" in source else ():
            source = source.replace(escape, character).replace(escape.lower(), character)
        try:
            source = base64.b64decode(source + "==", altchars=b"-_")
        except ValueError:
            raise ValueError("its data is not valid base64") from None
    return source, hashlib.sha256(source).digest() if isinstance(source, bytes) else b""


def _size(picture: Picture) -> int:
    return sum(len(tile.pixels) for tile in picture.tiles)
