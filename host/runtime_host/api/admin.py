"""Management, behind a key of its own."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from runtime_host.chat import Catalogue, Checked, Model, RequestError
from runtime_host.spec import LoadError, Unsupported

from .holding import hold_model
from .http import Json, json_response, read_body

router = APIRouter(prefix="/admin")


class NewAdapter(Checked):
    name: str = Field(min_length=1, max_length=200)
    path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")


@router.get("/adapters")
async def list_adapters(http: HttpRequest) -> Response:
    models: Catalogue = http.app.state.models
    return json_response({"data": [_card(name, model) for name, model in models.items() if model.adapter]})


@router.post("/adapters")
async def load_adapter(http: HttpRequest) -> Response:
    body, models = await read_body(http), http.app.state.models
    new, (_, base) = NewAdapter.parse(body), await hold_model(http, body.get("model"))
    if base.adapter:
        raise RequestError("An adapter goes on a base model, not on another adapter.", "model")
    if new.name in models:
        raise RequestError(f"The name {new.name} is taken. To replace an adapter, unload it first.", "name", status=409)
    try:
        await models.load_adapters(base, {new.name: new.path})
    except (LoadError, Unsupported) as error:
        raise RequestError(str(error), "path", "adapter_not_loaded") from error
    return json_response(_card(new.name, models[new.name]), 201)


@router.delete("/adapters/{name:path}")
async def unload_adapter(http: HttpRequest, name: str) -> Response:
    _, model = await hold_model(http, name)
    if not model.adapter:
        raise RequestError(f"{name} is not an adapter.", "name")
    await http.app.state.models.unload_adapter(name)
    return json_response(_card(name, model))


def _card(name: str, model: Model) -> Json:
    return {"name": name, "model": model.worker.model, "sha256": model.adapter and model.adapter.digest}
