"""The routes, behind the guards."""

import time

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from runtime_host.chat import Catalogue, RequestError
from runtime_host.serving import Unavailable

from . import (
    admin,
    admission_admin,
    audio,
    backends,
    console,
    control,
    decisions,
    embeddings,
    llama_cpp,
    messages,
    metrics,
    openai,
    openapi,
    receipts,
    responses,
    utilities,
)
from .guards import Access, Guard
from .holding import Drain, Holding
from .http import error_response
from .logs import ID_HEADERS, Observer


def create_app(models: Catalogue, access: Access, clerk: receipts.Clerk) -> FastAPI:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=ID_HEADERS,
    )
    meter, drain = metrics.Meter(models), Drain()
    app = FastAPI(
        openapi_url=None,
        middleware=[
            Middleware(Observer, meter.count, error_response),
            Middleware(Guard, access.check_source),
            *([cors] if access.origins else []),
            Middleware(Guard, access.check_key),
            Middleware(Holding, drain),
        ],
        exception_handlers=dict.fromkeys((RequestError, Unavailable, HTTPException), error_response),
    )
    app.state.models, app.state.clerk, app.state.started = models, clerk, int(time.time())
    app.state.meter, app.state.drain, app.state.operations = meter, drain, control.Operations()
    app.state.passes = access.passes
    for routes in (
        openai,
        openapi,
        responses,
        messages,
        llama_cpp,
        audio,
        decisions,
        embeddings,
        receipts,
        utilities,
        metrics,
        console,
        backends,
        admission_admin,
        control,
        admin,
    ):
        app.include_router(routes.router)
    return app
