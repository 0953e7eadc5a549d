"""OpenAI's Responses route. Nothing is stored."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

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
    with renamed(names):
        stream = await model.start(request := model.settled(request))
    return await ResponseNarrator(name, fields, request, toolbox).answer(http, stream, fields.stream)
