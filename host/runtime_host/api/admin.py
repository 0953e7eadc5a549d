"""Management, behind a key of its own."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from runtime_host.chat import Catalogue, Checked, Recipe, RequestError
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
    cards = [_card(name, each.recipe) for name, each in models.names.items() if name in each.recipe.adapters]
    return json_response({"data": cards})


@router.post("/adapters")
async def load_adapter(http: HttpRequest) -> Response:
    models: Catalogue = http.app.state.models
    body = await read_body(http)
    new, (_, base) = NewAdapter.parse(body), await hold_model(http, body.get("model"))
    if base.adapter:
        raise RequestError("An adapter goes on a base model, not on another adapter.", "model")
    await models.refresh()
    if new.name in models.names:
        raise RequestError(f"The name {new.name} is taken. To replace an adapter, unload it first.", "name", status=409)
    try:
        await models.load_adapter(base, new.name, new.path)
    except (LoadError, Unsupported) as error:
        raise RequestError(str(error), "path", "adapter_not_loaded") from error
    return json_response(_card(new.name, models.names[new.name].recipe), 201)


@router.delete("/adapters/{name:path}")
async def unload_adapter(http: HttpRequest, name: str) -> Response:
    models: Catalogue = http.app.state.models
    _, resident = await models.find(name)
    if name not in resident.recipe.adapters:
        raise RequestError(f"{name} is not an adapter.", "name")
    card = _card(name, resident.recipe)
    await models.unload_adapter(name)
    return json_response(card)


def _card(name: str, recipe: Recipe) -> Json:
    return {"name": name, "model": recipe.name, "sha256": recipe.adapters[name].digest}
