"""OpenAI's routes for speech."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import StreamingResponse

from runtime_host.chat import Checked, RequestError
from runtime_host.chat.transcripts import Style, heading
from runtime_host.serving import Unavailable
from runtime_host.spec import HostError

from .holding import hold_model
from .http import Json, arriving, dumps, error_body, json_response
from .streaming import EVENT_HEADERS, unless_disconnected

if TYPE_CHECKING:
    from runtime_host.chat.transcription import Transcription

router = APIRouter(prefix="/v1/audio")

MOST_UPLOAD_BYTES = 2**31
MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
ONLY = {
    "timestamp_granularities": ("segment",),
    "chunking_strategy": ("auto",),
    **dict.fromkeys(("beam_size", "best_of", "n"), ("1",)),
    **dict.fromkeys(("use_beam_search", "word_timestamps"), ("false", "False")),
    **dict.fromkeys(("hotwords", "to_language", "top_k", "top_p", "min_p", "max_completion_tokens"), ()),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), ()),
    **dict.fromkeys(("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()),
}
"""OpenAI's and other servers' further fields, and the values of each that ask for nothing more than is done anyway."""


class Delivery(Checked):
    response_format: Style = "json"
    stream: bool = False


@router.post("/transcriptions")
async def transcriptions(http: HttpRequest) -> Response:
    return await _answer(http, translate=False)


@router.post("/translations")
async def translations(http: HttpRequest) -> Response:
    return await _answer(http, translate=True)


async def _answer(http: HttpRequest, translate: bool) -> Response:
    from runtime_host.chat.transcription import Speech, Transcription  # PyAV is slow to import.

    file, fields = await _read_form(http)
    delivery = Delivery.parse(fields, strict=False)
    settings = {name: value for name, value in fields.items() if name in Speech.model_fields}
    with suppress(KeyError, ValueError):  # It may also be a level's name.
        settings["priority"] = int(settings["priority"])
    speech = Speech.parse(settings | {"translate": translate}, strict=False)
    _, model = await hold_model(http, fields.get("model"))
    transcription, style = await Transcription.start(model, file, speech), delivery.response_format
    meter, visit, name = http.app.state.meter, http.state.visit, model.worker.model
    http.scope["held"].callback(lambda: meter.add(visit, name, audio_seconds=round(transcription.done)))
    if delivery.stream:
        return StreamingResponse(_events(transcription, style), headers=EVENT_HEADERS, media_type="text/event-stream")
    transcript = await unless_disconnected(transcription.whole(), http.receive)
    if style in MEDIA_TYPES:
        return Response(transcript.written(style) + "\n" * (style == "text"), media_type=MEDIA_TYPES[style])
    usage = {"type": "duration", "seconds": transcript.duration}
    return json_response(transcript.fields(verbose=style == "verbose_json") | {"usage": usage})


async def _read_form(http: HttpRequest) -> tuple[BinaryIO, Json]:
    """A large file goes to a temporary one that has no name, and lasts until the response has been sent."""
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("Send the audio as multipart/form-data, in the field `file`.", "file")
    try:
        form = await MultiPartParser(
            http.headers, arriving(http, MOST_UPLOAD_BYTES), max_files=1, max_fields=64
        ).parse()
    except MultiPartException as error:
        raise RequestError(f"The form cannot be read: {error.message}") from None
    except OSError as error:
        raise Unavailable(f"The upload cannot be stored: {error.strerror}.") from None
    if not isinstance(upload := form.get("file"), UploadFile):
        raise RequestError("Upload the audio as a file, in the field `file`.", "file")
    http.scope["held"].callback(upload.file.close)
    fields: Json = {}
    for name, value in form.multi_items():
        if value not in (allowed := ONLY.get(field := name.partition("[")[0], (value,))) and value:
            choice = f"can only be {allowed[0]}" if allowed else "is not supported"
            raise RequestError(f"{field} {choice}.", field, "unsupported_parameter")
        if value:  # A form's blank field is one left out.
            fields[name] = value
    return upload.file, fields


async def _events(transcription: "Transcription", style: Style) -> AsyncIterator[str]:
    def event(kind: str, **fields: object) -> str:
        return f"data: {dumps({'type': f'transcript.text.{kind}', **fields})}\n\n"

    if opening := heading(style):
        yield event("delta", delta=opening)
    try:
        while (segments := await transcription.step()) is not None:
            events = [event("delta", delta=each.piece(style), segment=each._asdict()) for each in segments]
            yield "".join(events) or ": heartbeat\n\n"
    except HostError as error:
        yield f"data: {dumps(error_body(error))}\n\n"
        return
    transcript = transcription.transcript
    languages = [{"code": transcript.language}] if transcript.language else []
    yield event("done", text=transcript.written(style), languages=languages, duration=transcript.duration)
