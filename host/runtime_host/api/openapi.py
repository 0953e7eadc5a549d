"""`/openapi.json`: a port's routes, with what each takes and how it refuses. Nothing is built until it is asked for."""

import asyncio
import re
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING

from fastapi import APIRouter, FastAPI, Response
from fastapi import Request as HttpRequest

from .guards import OPEN_PATHS
from .http import MESSAGES_PATH, Json, json_response

if TYPE_CHECKING:
    from .openapi_shapes import Shape

CREDENTIALS = {
    "apiKey": "One of the keys given to --api-key, if there are any. It can also be sent as x-api-key.",
    "adminKey": "RUNTIME_HOST_ADMIN_KEY, or else the content of admin.key.",
    "token": "From POST /admin/admission/tokens, on the main port.",
}

router = APIRouter()


@router.get("/openapi.json")
async def describe_api(http: HttpRequest) -> Response:
    return json_response(await asyncio.to_thread(_of_api, http.app))


@cache
def _of_api(app: FastAPI) -> Json:
    from . import openapi_shapes as shapes

    def terms(path: str) -> tuple[str | None, "Shape"]:
        is_open = OPEN_PATHS.fullmatch(path.replace("{name}", "index.html"))
        credential = "adminKey" if path.startswith("/admin/") else None if is_open else "apiKey"
        return credential, shapes.MessagesRefusal if path.startswith(MESSAGES_PATH) else shapes.Refusal

    return _document(app, "runtime-host", shapes.API, terms)


@cache
def of_admission(app: FastAPI) -> Json:
    from . import openapi_shapes as shapes

    def terms(path: str) -> tuple[str | None, "Shape"]:
        return None if path == "/v1/health" else "token", shapes.AdmissionRefusal

    return _document(app, "runtime-host admission", shapes.ADMISSION, terms)


def _document(
    app: FastAPI, title: str, takes: Mapping[str, "Shape"], terms: Callable[[str], tuple[str | None, "Shape"]]
) -> Json:
    """`terms` gives a path's credential, and the shape of its errors."""
    from fastapi.openapi.utils import get_openapi
    from pydantic.json_schema import models_json_schema

    with warnings.catch_warnings(action="ignore"):  # Of a route with two methods, whose ids are replaced below.
        document = get_openapi(title=title, version=version("runtime-host"), routes=app.routes)
    paths = document["paths"]
    operations = [(method, path, operation) for path in paths for method, operation in paths[path].items()]
    used = [
        shape for method, path, _ in operations for shape in (takes.get(f"{method.upper()} {path}"), terms(path)[1])
    ]
    references, schemas = models_json_schema(
        [(shape, "validation") for shape in dict.fromkeys(used) if shape], ref_template="#/components/schemas/{model}"
    )
    for method, path, operation in operations:
        credential, refusal = terms(path)
        operation["operationId"] = "_".join([method, *re.findall(r"\w+", path)])
        operation["security"] = [{credential: []}] if credential else []
        errors = {"description": "An error.", "content": _content(references[refusal, "validation"])}
        operation["responses"] = {"2XX": {"description": "See the manual."}, "4XX": errors, "5XX": errors}
        if (shape := takes.get(f"{method.upper()} {path}")) and method == "get":
            fields = shape.model_json_schema()["properties"].items()
            operation["parameters"] = [{"name": n, "in": "query", "required": True, "schema": s} for n, s in fields]
        elif shape:
            media_type = "multipart/form-data" if "file" in shape.model_fields else "application/json"
            content = _content(references[shape, "validation"], media_type)
            operation["requestBody"] = {"required": True, "content": content}
    needed = {terms(path)[0] for path in paths}
    schemes = {
        name: {"type": "http", "scheme": "bearer", "description": description}
        for name, description in CREDENTIALS.items()
        if name in needed
    }
    return document | {"components": {"schemas": schemas["$defs"], "securitySchemes": schemes}}


def _content(schema: Json, media_type: str = "application/json") -> Json:
    return {media_type: {"schema": schema}}
