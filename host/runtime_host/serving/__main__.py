"""The worker process: open one Engine, then run ticks for as long as there is work."""

import gc
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from typing import cast

from runtime_host.routing import discover, explain
from runtime_host.routing.router import Router
from runtime_host.scheduler import Scheduler
from runtime_host.spec import Engine, LoadError, cache_folder

from .disk import DiskTier
from .loop import Host, run
from .shelf import Shelf
from .wire import Loaded


def disk_tier(engine: Engine, cap: int) -> DiskTier:
    if (reason := engine.describe().capability("state")) is not True:
        raise LoadError(f"Cannot use --cache-disk. {reason}")
    return DiskTier(engine, Shelf(cache_folder() / "state", cap))


def main(host: Host) -> None:
    listings = discover()
    [load] = host.receive(wait=True)
    router, options = Router(*load), load.options
    try:
        route = router.open(listings)
        for line in router.news(route):
            print(line, file=sys.stderr)
        engine, certificate = cast(Engine, route.engine), route.certificate
        tier = disk_tier(engine, options.cache_disk) if options.cache_disk else None
        backend = next(listing.backend for listing in listings if listing.name == route.backend)
        texts: Mapping[str, bytes] = getattr(backend, "text_files", lambda artifact: {})(load.artifact)
    except Exception as error:
        host.send(LoadError(explain(error)))
        return
    with closing(engine), closing(tier) if tier else nullcontext():
        gc.freeze()
        record = route.record.model_dump(exclude={"checks"})
        strategy = certificate.name if certificate else None
        host.send(Loaded(route.backend, engine.describe(), strategy, texts, record, router.footprint))
        run(engine, Scheduler(engine, certificate.slot if certificate else None, tier), tier, host)


def exit_with_host() -> None:
    """Standard input is a pipe that ends when the host does, however it dies and whatever the Engine is doing."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_with_host, daemon=True).start()
    with suppress(ConnectionError):
        main(Host(int(sys.argv[1])))
    gc.unfreeze()  # Or Triton would report what is frozen as leaked.
