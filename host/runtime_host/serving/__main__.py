"""The worker process: open one Engine, then run ticks for as long as there is work."""

import gc
import os
import sys
import threading
from contextlib import closing, nullcontext, suppress

from runtime_host.routing import certify, check_engine, choose_backend, discover, explain, open_backend
from runtime_host.scheduler import Scheduler
from runtime_host.spec import Certificate, Engine, LoadError, Strategy, cache_folder

from .disk import DiskTier
from .loop import Host, run
from .shelf import Shelf
from .wire import Loaded


def drafting(engine: Engine, strategy: Strategy, spare: bool) -> Certificate | None:
    try:
        return certify(engine, strategy)
    except LoadError as error:
        if not spare:
            raise
        print(f"The bundle's drafter is not loaded. {explain(error)}", file=sys.stderr)
        return certify(engine, Strategy("auto"))


def disk_tier(engine: Engine, cap: int) -> DiskTier:
    if (reason := engine.describe().capability("state")) is not True:
        raise LoadError(f"Cannot use --cache-disk. {reason}")
    return DiskTier(engine, Shelf(cache_folder() / "state", cap))


def main(host: Host) -> None:
    listings = discover()
    [(artifact, options, name, strategy, spare)] = host.receive(wait=True)
    try:
        backend = choose_backend(listings, artifact, name)
        engine = open_backend(backend, artifact, options)
        check_engine(engine, backend.name)
        certificate = drafting(engine, strategy, spare) if strategy else None
        tier = disk_tier(engine, options.cache_disk) if options.cache_disk else None
    except Exception as error:
        host.send(LoadError(explain(error)))
        return
    with closing(engine), closing(tier) if tier else nullcontext():
        gc.freeze()
        host.send(Loaded(backend.name, engine.describe(), certificate.name if certificate else None))
        run(engine, Scheduler(engine, certificate.slot if certificate else None, tier), tier, host)


def exit_with_host() -> None:
    """Standard input is a pipe that ends when the host does, however it dies and whatever the Engine is doing."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_with_host, daemon=True).start()
    with suppress(ConnectionError):
        main(Host(int(sys.argv[1])))
