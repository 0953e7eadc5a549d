"""What each route takes, as a caller sends it. The fields and their limits come from the classes that check them."""

from collections.abc import Collection
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, RootModel, WithJsonSchema, create_model

from runtime_host.chat import NamedTool, Request, StructuralTags, TokenIds
from runtime_host.chat.decisions import Decision
from runtime_host.chat.embeddings import EmbeddingRequest, RerankRequest
from runtime_host.chat.request import LONGEST_STOP, MOST_MESSAGES, MOST_STOPS, Function, Message
from runtime_host.chat.transcription import Speech

from . import admin, admission_admin, audio, control, decisions, embeddings, llama_cpp, translating, utilities
from . import admission_wire as wire
from . import messages_documents as documents
from . import messages_requests as messages
from . import messages_tools as offers
from . import openai_requests as openai
from . import responses_requests as responses
from . import responses_tools as toolbox
from .http import Json

Shape = type[BaseModel]


def _shape(title: str, /, *parts: Any, **own: Any) -> Any:
    """Each of `parts` is a Shape, or fields from `_some`. In `own`, a type that allows None is optional."""
    fields: Json = {}
    for part in parts:
        fields |= part if isinstance(part, dict) else _some(part, part.model_fields)
    fields |= {name: (kind, None if type(None) in getattr(kind, "__args__", ()) else ...) for name, kind in own.items()}
    closed = any(getattr(part, "model_config", {}).get("extra") == "forbid" for part in parts)
    return create_model(title, __config__={"extra": "forbid" if closed else None}, **fields)


def _some(shape: Shape, names: Collection[str]) -> Json:
    return {name: (field.annotation, field) for name, field in shape.model_fields.items() if name in names}


def _typed(kind: str, /, *parts: Any, **own: Any) -> Any:
    return _shape(kind.title().replace("_", ""), *parts, **own, type=_one_of(kind))


def _one_of(*words: str) -> Any:
    return Literal[words]


def _list(*kinds: Any, **limits: Any) -> Any:
    return Annotated[list[reduce(or_, kinds)], Field(**limits)]  # type: ignore[misc]


NAMED = _shape("Named", model=str | None)
TIERED = _shape("Tiered", NAMED, service_tier=str | None)
SAMPLING = _some(Request, set(translating.PASSED_ON) - {"max_tokens", "stop"})
STOPS = _list(Annotated[str, Field(max_length=LONGEST_STOP)], max_length=MOST_STOPS) | None
DATA_URL = Annotated[str, Field(description="A data: URL. No other is fetched.")]
DETAIL = _one_of("auto", "low", "high", "original") | None
MODES = _one_of("auto", "none", "required")
TEXT = _typed("text", translating.Text)

_IMAGE_URL = _typed("image_url", image_url=_shape("ImageData", url=DATA_URL, detail=DETAIL))
_MESSAGE = _shape(
    "ChatMessage",
    _some(Message, Message.model_fields.keys() - {"images"}),
    role=_one_of("system", "developer", "user", "assistant", "tool", "function"),
    content=str | _list(TEXT, _IMAGE_URL) | None,
    function_call=Function | None,
)
_TAGS = _some(StructuralTags, ["structures", "triggers"])
_FORMATS = (
    _shape("PlainFormat", type=_one_of("text", "json_object"))
    | _typed(
        "json_schema", json_schema=_shape("NamedSchema", _some(responses.Format, ["name", "json_schema", "strict"]))
    )
    | _typed("structural_tag", _TAGS)
)
_OUTPUTS = (
    _shape("SchemaOutput", given=Annotated[Json, Field(alias="json")])
    | _shape("RegexOutput", regex=str)
    | _shape("ChoiceOutput", choice=list[str])
)
_COMMON = _shape(
    "Common",
    TIERED,
    _some(Request, openai.SHARED),
    openai.Delivery,
    stop=str | STOPS,
    response_format=_FORMATS | None,
    structured_outputs=_OUTPUTS | None,
)
Chat = _shape(
    "Chat",
    _some(_COMMON, _COMMON.model_fields.keys() - {"input_extra"}),
    SAMPLING,
    openai.ChatFields,
    openai.ToolFields,
    messages=_list(_MESSAGE, min_length=1, max_length=MOST_MESSAGES),
    max_completion_tokens=Annotated[int, Field(ge=1)] | None,
    tool_choice=MODES
    | openai.ChosenFunction
    | _shape("AllowedFunctions", type=_one_of("allowed_tools"), allowed_tools=openai.AllowedTools)
    | None,
    function_call=_one_of("auto", "none") | NamedTool | None,
)
_FOR_CHAT = {"reasoning_effort", "thinking_token_budget", "reasoning_budget_message", "include_reasoning"}
_FOR_CHAT |= {"parallel_tool_calls", "continue_final_message", "add_generation_prompt"}
Completion = _shape(
    "Completion",
    _some(_COMMON, _COMMON.model_fields.keys() - _FOR_CHAT),
    _some(Request, ["echo", "logprobs", "suffix"]),
    prompt=str | TokenIds | list[str | TokenIds],
)
_LLAMA_CPP = _shape(
    "LlamaCpp",
    _some(Completion, Completion.model_fields.keys() - {"stream_options", "prompt", "suffix", "echo"}),
    llama_cpp.Delivery,
    n_predict=Annotated[int, Field(ge=-2)] | None,
)

_PARTS = str | _list(
    _shape("InputText", translating.Text, type=_one_of(*translating.TEXT_TYPES)),
    _typed("input_image", image_url=DATA_URL, detail=DETAIL),
)
_ITEMS = _list(
    _shape("InputMessage", responses.Turn, type=_one_of("message") | None, content=_PARTS),
    _typed("reasoning", summary=_PARTS | None, content=_PARTS | None),
    _typed("function_call", responses.FunctionCall),
    _typed("custom_tool_call", responses.CustomCall),
    _shape(
        "CallOutput",
        responses.CallOutput,
        type=_one_of("function_call_output", "custom_tool_call_output"),
        output=_PARTS,
    ),
)
_CALLABLE = _shape("CallableTool", toolbox.Definition, type=_one_of(*toolbox.CALLABLE), name=str)
_CHOSEN = _shape("ChosenTool", toolbox.Target, type=_one_of(*toolbox.CALLABLE))
Responses = _shape(
    "Responses",
    TIERED,
    SAMPLING,
    responses.ResponsesBody,
    input=str | _ITEMS,
    tools=_list(_CALLABLE, _typed("namespace", toolbox.Namespace, tools=_list(_CALLABLE))) | None,
    tool_choice=MODES | _CHOSEN | _typed("allowed_tools", toolbox.AllowedTools) | None,
    stop=str | STOPS,
)

_IMAGE = _typed("image", source=_typed("base64", media_type=str, data=str))
_DOCUMENT = _typed(
    "document",
    documents.Document,
    source=_shape("TextSource", documents.PlainText, type=_one_of("text"))
    | _shape("ContentSource", type=_one_of("content"), content=str | _list(TEXT, _IMAGE)),
)
_SEARCH_RESULT = _typed("search_result", documents.SearchResult, content=_list(TEXT))
_BLOCKS = _list(
    TEXT,
    _IMAGE,
    _DOCUMENT,
    _SEARCH_RESULT,
    _shape("ThinkingBlock", messages.Thought, type=_one_of("thinking")),
    _typed("tool_use", messages.ToolUse),
    _typed(
        "tool_result",
        messages.ToolResult,
        content=str | _list(TEXT, _IMAGE, _DOCUMENT, _SEARCH_RESULT, _typed("tool_reference", offers.Reference)) | None,
    ),
    offers.Change,
)
Messages = _shape(
    "Messages",
    TIERED,
    SAMPLING,
    messages.MessagesBody,
    messages=_list(_shape("MessagesTurn", messages.Turn, content=str | _BLOCKS), min_length=1),
    system=str | _list(TEXT) | None,
    tools=_list(_shape("MessagesTool", offers.Definition)) | None,
    stop_sequences=STOPS,
)

Audio = _shape(
    "Audio",
    NAMED,
    _some(Speech, Speech.model_fields.keys() - {"translate"}),
    audio.Delivery,
    file=Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})],
)
Tokenize = _shape(
    "Tokenize",
    NAMED,
    utilities.Text,
    utilities.Content,
    utilities.Pieces,
    openai.ToolFields,
    _some(Request, ["continue_final_message", "add_generation_prompt", "chat_template_kwargs"]),
    prompt=str | None,
    content=str | None,
    messages=_list(_MESSAGE) | None,
)
_DECISION_TERMS = (
    _some(decisions.Envelope, decisions.Envelope.model_fields.keys() - {"input"}),
    _some(Request, decisions.PASSED_ON),
)
_DECISIONS = _shape("BareDecision", *_DECISION_TERMS, Decision) | _shape(
    "WrappedDecision", *_DECISION_TERMS, input=Decision
)
Decide = create_model("Decide", __base__=RootModel, root=(_DECISIONS, ...))

Embed = _shape(
    "Embed",
    NAMED,
    _some(EmbeddingRequest, EmbeddingRequest.model_fields),
    _some(embeddings.Delivery, ["encoding_format"]),
    input=str | TokenIds | list[str] | list[TokenIds],
)
Rerank = _shape(
    "Rerank", NAMED, _some(RerankRequest, RerankRequest.model_fields), _some(embeddings.Delivery, ["return_documents"])
)

API: dict[str, Shape] = {
    "POST /v1/chat/completions": Chat,
    "POST /v1/completions": Completion,
    "POST /completion": _shape("LlamaCppCompletion", _LLAMA_CPP, _some(Completion, ["prompt"])),
    "POST /infill": _shape("Infill", _LLAMA_CPP, llama_cpp.Cursor),
    "POST /v1/responses": Responses,
    "POST /v1/messages": Messages,
    "POST /v1/messages/count_tokens": Messages,
    "POST /v1/audio/transcriptions": Audio,
    "POST /v1/audio/translations": Audio,
    "POST /v1/embeddings": Embed,
    "POST /v1/rerank": Rerank,
    "POST /v2/rerank": Rerank,
    "POST /v1/decisions": Decide,
    "POST /tokenize": Tokenize,
    "POST /detokenize": _shape("Detokenize", NAMED, utilities.Tokens),
    "POST /admin/models": control.Command,
    "POST /admin/adapters": _shape("NewAdapter", NAMED, admin.NewAdapter),
    "POST /admin/admission/tokens": admission_admin.NewToken,
}
ADMISSION: dict[str, Shape] = {
    "POST /v1/request": wire.SlotRequest,
    "GET /v1/status": wire.Subject,
    "POST /v1/renew": wire.Renewal,
    "POST /v1/release": wire.Release,
    "POST /v1/cancel": wire.Cancellation,
}

Refusal = _shape("Refusal", error=_shape("Error", message=str, type=str, param=str | None, code=str | None))
MessagesRefusal = _shape("MessagesRefusal", type=_one_of("error"), error=_shape("MessagesError", type=str, message=str))
AdmissionRefusal = _shape("AdmissionRefusal", kind=_one_of("error"), code=str, message=str)
