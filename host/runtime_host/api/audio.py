"""OpenAI's routes for speech."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated, BinaryIO

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field, TypeAdapter
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import StreamingResponse

from runtime_host.chat import Checked, RequestError
from runtime_host.chat.transcripts import Style, Transcript, heading
from runtime_host.serving import Unavailable
from runtime_host.spec import HostError

from .field_aliases import Alias, Options, refuse, translated
from .holding import hold_model
from .http import Json, arriving, dumps, error_body, json_response
from .streaming import EVENT_HEADERS, unless_disconnected

if TYPE_CHECKING:
    from runtime_host.chat.transcription import Transcription

router = APIRouter(prefix="/v1/audio")

MOST_UPLOAD_BYTES = 2**31
MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
UNSUPPORTED: Options = {
    # OpenAI's.
    "timestamp_granularities": ("segment",),
    "chunking_strategy": ("auto",),
    **dict.fromkeys(("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()),
    # vLLM's.
    **dict.fromkeys(("n", "top_p", "length_penalty", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), (0,)),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "include_stop_str_in_output", "watermarking"), (False,)),
    **dict.fromkeys(("hotwords", "max_completion_tokens", "transcript_mode", "vllm_xargs"), ()),
    "stream_continuous_usage_stats": (False,),
    "top_k": (0, -1),
    # whisper.cpp's.
    **dict.fromkeys(("offset_t", "offset_n", "duration", "max_len", "audio_ctx"), (0,)),
    **dict.fromkeys(("detect_language", "diarize", "tinydiarize", "split_on_word", "vad"), (False,)),
    **dict.fromkeys(("no_timestamps", "token_timestamps"), (False,)),
    **dict.fromkeys(("carry_initial_prompt", "suppress_nst", "suppress_non_speech"), (True,)),
    **dict.fromkeys(("vad_threshold", "vad_speech_pad_ms", "vad_samples_overlap", "vad_max_speech_duration_s"), ()),
    **dict.fromkeys(("vad_min_speech_duration_ms", "vad_min_silence_duration_ms"), ()),
    **dict.fromkeys(("beam_size", "best_of"), (1, -1)),
    "max_context": (-1,),
    "word_thold": (0.01,),
    "entropy_thold": (2.4,),
    "logprob_thold": (-1,),
    "no_speech_thold": (0.6,),
    # Those of servers built on faster-whisper.
    **dict.fromkeys(("vad_filter", "without_timestamps", "word_timestamps"), (False,)),
}
"""Fields that are not implemented, and the values of each that ask for nothing more than is done anyway."""
ALIASES = {
    "initial_prompt": Alias("prompt"),
    "no_context": Alias("condition_on_previous_text", {True: False, False: True}),
    "task": Alias("translate", {"transcribe": False, "translate": True}),
    "temperature_inc": Alias("fallback", {0: False, 0.2: True}),
    "to_language": Alias("translate", {"en": True, "english": True}),
}
SCALARS = {*UNSUPPORTED, *ALIASES, "translate", "fallback", "priority", "condition_on_previous_text"} - {
    "initial_prompt"
}
"""The fields whose text is compared with numbers and booleans."""
_scalar = TypeAdapter[object](
    Annotated[int | float | bool | str, Field(union_mode="left_to_right")], config={"defer_build": True}
)


class Delivery(Checked):
    response_format: Style = "json"
    stream: bool = False
    stream_include_usage: bool = False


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
    with translated(fields, ALIASES) as ours:
        settings = {name: value for name, value in ours.items() if name in Speech.model_fields}
        speech = Speech.parse({"translate": translate} | settings, strict=False)
        if translate and not speech.translate:
            raise RequestError("This route always translates. Use /v1/audio/transcriptions.", "translate")
    _, model = await hold_model(http, fields.get("model"))
    transcription, style = await Transcription.start(model, file, speech), delivery.response_format
    meter, visit, name = http.app.state.meter, http.state.visit, model.worker.model
    http.scope["held"].callback(lambda: meter.add(visit, name, audio_seconds=round(transcription.done)))
    if delivery.stream:
        return StreamingResponse(
            _events(transcription, delivery), headers=EVENT_HEADERS, media_type="text/event-stream"
        )
    transcript = await unless_disconnected(transcription.whole(), http.receive)
    if style in MEDIA_TYPES:
        return Response(transcript.written(style) + "\n" * (style == "text"), media_type=MEDIA_TYPES[style])
    return json_response(transcript.fields(verbose=style == "verbose_json") | _usage(transcript))


def _usage(transcript: Transcript) -> Json:
    return {"usage": {"type": "duration", "seconds": transcript.duration}}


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
        if value:  # A form's blank field is one left out.
            field = name.partition("[")[0]
            fields[name] = _scalar.validate_python(value) if field in SCALARS and isinstance(value, str) else value
            refuse({field: fields[name]}, UNSUPPORTED)
    return upload.file, fields


async def _events(transcription: "Transcription", delivery: Delivery) -> AsyncIterator[str]:
    style = delivery.response_format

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
    usage = _usage(transcript) if delivery.stream_include_usage else {}
    yield event("done", text=transcript.written(style), languages=languages, duration=transcript.duration, **usage)
