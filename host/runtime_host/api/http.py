"""What every route shares: reading a body, and answering in JSON."""

import json
import string
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from runtime_host.chat import RequestError
from runtime_host.chat.checked import parse_json
from runtime_host.serving import Unavailable

MOST_BODY_BYTES = 8 * 2**20
MOST_IMAGE_BODY_BYTES = 64 * 2**20
IMAGE_PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"
BASE64 = (string.ascii_letters + string.digits + "+/-_=\\").encode()
"""In either alphabet, and with JSON's escapes."""
RUN_BYTES = 4096
MOST_NESTING = 200
"""The parser's own limit."""
MESSAGES_PATH = "/v1/messages"
MESSAGES_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}

Json = dict[str, Any]
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
"""ASCII only, since some clients split a stream's lines at U+2028."""


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(content), status, headers, "application/json")


async def arriving(http: HttpRequest, most: int) -> AsyncGenerator[bytes, None]:
    """The body's parts. One of over `most` bytes is refused as soon as that is known."""
    too_large = RequestError(f"The body may be at most {most} bytes.", code="body_too_large", status=413)
    if int(http.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async for part in http.stream():
            if (most := most - len(part)) < 0:
                raise too_large
            yield part
    except ClientDisconnect:
        raise RequestError("The connection closed before the body ended.") from None


async def read_body(http: HttpRequest, most: int = MOST_BODY_BYTES) -> Json:
    """Where there may be images, long runs of base64 do not count towards `most`, since they cost little to parse."""
    parts = arriving(http, MOST_IMAGE_BODY_BYTES if http.scope["path"] in IMAGE_PATHS else most)
    data = b"".join([part async for part in parts]).removeprefix(BOM_UTF8)
    runs = (data[at : at + RUN_BYTES] for at in range(0, len(data), RUN_BYTES))
    if len(data) > most and sum(len(run) for run in runs if run.translate(None, BASE64)) > most:
        message = f"The body may be at most {most} bytes, besides its images."
        raise RequestError(message, code="body_too_large", status=413)
    try:
        body = parse_json(data)
    except ValueError as error:
        reason = str(error).replace(
            "recursion limit exceeded", f"it may be nested at most {MOST_NESTING} deep, and is deeper"
        )
        raise RequestError(f"The body is not valid JSON: {reason}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise RequestError("The body should be a JSON object.", code="invalid_json")
    http.state.body = data
    return body


def error_body(error: Exception) -> Json:
    if isinstance(error, RequestError):
        kind, param, code = "invalid_request_error", error.param, error.code
    else:
        kind = "rate_limit_error" if getattr(error, "status", 0) == 429 else "server_error"
        param, code = None, getattr(error, "code", "model_unavailable")
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def messages_error_body(error: Exception) -> Json:
    """Anthropic's shape has no `param`, so the message names the field. Only a lock's errors add a `code`."""
    kind, message = MESSAGES_ERRORS.get(getattr(error, "status", 0), "api_error"), str(error)
    if isinstance(error, RequestError):
        kind = MESSAGES_ERRORS.get(error.status, "invalid_request_error")
        if error.param and error.param not in message and error.code != "context_length_exceeded":
            message = f"{error.param}: {message}"
    code = error_body(error)["error"]["code"] or ""
    of_lock = {"code": code} if code.startswith("inference_") else {}
    return {"type": "error", "error": {"type": kind, "message": message, **of_lock}}


async def error_response(http: HttpRequest, error: Exception) -> Response:
    """For a RequestError, Unavailable, or the router's own refusal."""
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = RequestError(f"{error.detail}: {http.method} {http.scope['path'][:200]}", status=error.status_code)
    if isinstance(error, Unavailable) and error.retry_after:
        headers = {"retry-after": str(error.retry_after)}
    status = error.status if isinstance(error, RequestError | Unavailable) else 503
    http.state.visit.facts["error"] = getattr(error, "code", None)
    shape = messages_error_body if f"{http.scope['path']}/".startswith(f"{MESSAGES_PATH}/") else error_body
    return json_response(shape(error), status, {"www-authenticate": "Bearer"} if status == 401 else headers)
