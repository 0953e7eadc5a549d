"""OpenAI's Responses route. Nothing is stored."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import RequestError

from .http import find_model, read_body
from .responses_replies import ResponseNarrator
from .responses_requests import ResponsesBody, responses_request
from .responses_tools import Toolbox
from .translating import renamed

router = APIRouter(prefix="/v1/responses")


@router.post("")
async def create_response(http: HttpRequest) -> Response:
    body = await read_body(http)
    name, model = find_model(http, body.get("model"))
    fields = ResponsesBody.parse(body)
    toolbox = Toolbox(fields.tools, fields.tool_choice)
    request, names = responses_request(body, fields, toolbox)
    narrator = ResponseNarrator(name, fields, request, toolbox)
    try:
        with renamed(names):
            stream = await model.start(request)
    except RequestError as error:
        if fields.stream and error.code == "context_length_exceeded" and _is_codex(http):
            return Response(narrator.refusal(error), media_type="text/event-stream")
        raise
    return await narrator.answer(http, stream, fields.stream)


def _is_codex(http: HttpRequest) -> bool:
    """Codex knows an overflow only as a failed stream. Everyone else is better served by a 400."""
    return any(http.headers.get(name, "").lower().startswith("codex") for name in ("originator", "user-agent"))
