"""OpenAI's Responses route. No response is stored."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from . import receipts
from .holding import hold_model
from .http import read_body
from .responses_replies import ResponseNarrator
from .responses_requests import ResponsesBody, responses_request
from .responses_tools import Toolbox
from .translating import renamed

router = APIRouter(prefix="/v1/responses")


@router.post("")
async def create_response(http: HttpRequest) -> Response:
    body = await read_body(http)
    name, model = await hold_model(http, body.get("model"))
    fields = ResponsesBody.parse(body)
    toolbox = Toolbox(fields.tools, fields.tool_choice)
    request, names = responses_request(body, fields, toolbox)
    with renamed(names):
        narrator = ResponseNarrator(name, fields, model.settled(request), toolbox)
        stream = await receipts.start(http, narrator.reply["id"], model, request)
    return await narrator.answer(http, stream, fields.stream)
