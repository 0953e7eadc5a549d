"""A Worker on the test's own event loop."""

from contextlib import asynccontextmanager, closing

import pytest

from runtime_host.chat import Model, Request
from runtime_host.serving import Limits, Worker
from runtime_host.spec import Options

from .scripted import install


@pytest.fixture(scope="module", autouse=True)
def scripted_plugin(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(install(tmp_path_factory.mktemp("plugins"), scripted="support.scripted"))
        yield


@asynccontextmanager
async def connected(folder, limits=Limits(), **options):  # noqa: B008
    """A function from a script to its reply's text, which has the `worker`."""

    async def ask(salt, **fields):
        with closing(await model.start(Request.parse({"prompt": "a", "cache_salt": salt, **fields}))) as stream:
            return (await stream.whole()).text

    with closing(Worker(str(folder), Options(**options), limits=limits)) as ask.worker:
        model = Model(ask.worker, None)
        await ask.worker.connect()
        try:
            yield ask
        finally:
            ask.worker.disconnect()
