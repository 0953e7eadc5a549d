"""All that touches Ray. Serve places each replica, watches it and replaces it, and carries the messages both ways."""

import asyncio
import logging
import math
import os
import re
import signal
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica
from ray.util.placement_group import PlacementGroup

from runtime_host.routing import explain
from runtime_host.spec import HostError, LoadError

from ..process import SAVING_SECONDS
from ..wire import Command
from .relay import Arrival, Bulletin, Order, Relay

REACH_SECONDS = 5
HEALTH_SECONDS = 2
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 300
"""Seconds between two tries to bring a replica in. The pause doubles for as long as they fail."""

News = Arrival | Bulletin | LoadError
"""A session is an Arrival, then Bulletins. An error ends it, and another begins."""
_deploying = threading.Lock()
"""Serve's configuration cannot be built on two threads at once."""


class Cluster(NamedTuple):
    replicas: int
    """Of each model."""
    cpus: int
    gpus: float
    """What each replica reserves."""
    token: PlacementGroup
    """Ray removes it when the host has gone, however that came about. Serve's applications would stay."""


def join(address: str, replicas: int, models: int, threads: int | None, gpus: float) -> Cluster:
    """Call it once, on the main thread. By default, the replicas of all the models share out the cluster's CPUs."""
    if address != "auto":
        _reach(address)
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")  # One try at a port that is not Ray's.
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise LoadError(f"Cannot join the Ray cluster at {address}: {_gist(error)}") from error
    finally:
        signal.signal(signal.SIGTERM, handler)
    nodes, wanted = [node["Resources"] for node in ray.nodes() if node["Alive"]], replicas * models

    def room(cpus: int) -> float:
        return sum(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) // gpus if gpus else math.inf) for node in nodes)

    most = int(max(node.get("CPU", 0) for node in nodes))
    cpus = threads or next((cpus for cpus in range(most, 1, -1) if room(cpus) >= wanted), 1)
    if room(cpus) < wanted:
        raise LoadError(
            f"The Ray cluster has room for {room(cpus):g} replicas of {cpus} CPUs and {gpus:g} GPUs, and {wanted} are "
            "needed. Add nodes, or lower --replicas, --threads or --replica-gpus."
        )
    logging.getLogger("ray.serve").addFilter(lambda record: False)  # What matters comes back to us as an error.
    _start_serve()  # On another thread, its imports would race with the caller's.
    return Cluster(replicas, cpus, gpus, ray.util.placement_group([{"memory": 1}]))


def _start_serve() -> None:
    """Unless it is running. Deploying would start it too, but with an HTTP port on every node."""
    serve.start(proxy_location="Disabled")


def _reach(address: str) -> None:
    """Ray would try a wrong address for minutes, and would take "local" as an order to start a cluster."""
    if not (parts := re.fullmatch(r"\[?([\w.:-]+?)]?:(\d{1,5})", address)) or int(parts[2]) > 65535:
        raise LoadError(f"--ray takes HOST:PORT of a running cluster's head, or auto, and not {address!r}.")
    try:
        socket.create_connection((parts[1], int(parts[2])), REACH_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise LoadError(f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`.") from error


def _gist(error: BaseException) -> str:
    """Ray's errors hold whole tracebacks."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1 if "Traceback" in str(error) else 0] if lines else type(error).__name__


class Replica:
    """Runs in Serve's actor. The model loads in a session, so that its errors reach the host as they are."""

    def __init__(self, token: PlacementGroup) -> None:
        self._token = token
        self._relays: dict[int, Relay] = {}
        # Serve is about to open a port for calls on every interface, even in a cluster that is on loopback.
        own = f"[{ip}]:0" if ":" in (ip := ray.util.get_node_ip_address()) else f"{ip}:0"
        vars(serve_replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(server, own)

    async def attend(self, session: int, order: Order) -> AsyncIterator[News]:
        await self._dismiss()
        try:
            self._relays[session] = relay = await asyncio.to_thread(Relay, order)
            arrival = await asyncio.to_thread(relay.arrive)
            await relay.connect()
            yield arrival
            while bulletin := await relay.bulletin():
                yield bulletin
            yield LoadError(relay.failure)
        except Exception as error:
            reason = str(error) if isinstance(error, HostError) else explain(error)
            yield LoadError(f"On {socket.gethostname()}: {reason}")
        finally:
            await self._dismiss(session)

    async def obey(self, session: int, commands: Sequence[Command]) -> None:
        if relay := self._relays.get(session):
            for command in commands:
                relay.obey(command)

    async def check_health(self) -> None:
        if (await asyncio.to_thread(ray.util.placement_group_table, self._token))["state"] == "REMOVED":
            await self._dismiss()
            await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)

    async def _dismiss(self, last: float = math.inf) -> None:
        for relay in [self._relays.pop(session) for session in [*self._relays] if session <= last]:
            relay.disconnect()
            await asyncio.to_thread(relay.close)


class Deployment:
    """One application with one replica, so that the host can choose among them. `hear` is called on its own thread."""

    def __init__(self, cluster: Cluster, order: Order, hear: Callable[["Deployment", int, News], None]) -> None:
        self.name, self._cluster, self._order, self._hear = (
            f"runtime-host-{uuid.uuid4().hex[:12]}",
            cluster,
            order,
            hear,
        )
        self.placed = False
        self._closed = threading.Event()
        self._stream: tuple[int, Any] | None = None
        threading.Thread(target=self._run, name=self.name, daemon=True).start()

    async def send(self, session: int, commands: Sequence[Command]) -> None:
        """If they may not have arrived, the session ends."""
        try:
            await self._handle.obey.remote(session, commands)
        except Exception:
            self.dismiss(session)

    def dismiss(self, session: int) -> None:
        if (stream := self._stream) and stream[0] == session:
            stream[1].cancel()

    def close(self) -> None:
        """Block until its CPUs are free."""
        with _deploying:
            if self._closed.is_set():
                return
            self._closed.set()
        if self._stream:
            self.dismiss(self._stream[0])
        with suppress(Exception):  # If the cluster is out of reach, the token does the same.
            serve.delete(self.name)

    def _deploy(self) -> None:
        cluster = self._cluster
        replica = serve.deployment(
            Replica,
            ray_actor_options={"num_cpus": cluster.cpus, "num_gpus": cluster.gpus},
            health_check_period_s=HEALTH_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=SAVING_SECONDS,
            logging_config={"enable_access_log": False},
        )
        _start_serve()
        target = serve.RunTarget(replica.bind(cluster.token), self.name, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        self._handle: Any = handle

    def _run(self) -> None:
        try:
            with _deploying:
                if self._closed.is_set():
                    return
                self._deploy()
            self._handle.obey.remote(0, []).result()
        except Exception as error:
            self._hear(self, 0, LoadError(f"Ray could not start a replica: {_gist(error)}"))
            return
        self.placed, session, pause = True, 0, 0.0
        while not self._closed.wait(pause):
            began, session = time.monotonic(), session + 1
            self._hear(self, session, self._attend(session))
            lasted = time.monotonic() - began > LONGEST_PAUSE
            pause = FIRST_PAUSE if lasted or not pause else min(2 * pause, LONGEST_PAUSE)

    def _attend(self, session: int) -> LoadError:
        try:
            stream = self._handle.options(stream=True).attend.remote(session, self._order)
            self._stream = session, stream
            for news in stream:
                if isinstance(news, LoadError):
                    return news
                self._hear(self, session, news)
        except BaseException as error:  # A cancellation is not an Exception.
            return LoadError(_gist(error))
        return LoadError("Its session ended.")
