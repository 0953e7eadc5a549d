"""Where `serve` runs its models, when that is a Ray cluster."""

import math
from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from runtime_host.serving.cluster.deployment import Cluster

CLUSTER_FLAGS: dict[str, dict[str, Any]] = {
    "--ray": {"metavar": "ADDRESS", "help": "Run the models on this Ray cluster: HOST:PORT of its head, or auto."},
    "--replicas": {
        "type": click.IntRange(1, 1024),
        "metavar": "N",
        "show_default": "1",
        "help": "With --ray: how many copies of each model to run.",
    },
    "--replica-gpus": {
        "type": click.FloatRange(0, 1),
        "metavar": "SHARE",
        "show_default": "0",
        "help": "With --ray: how much of a GPU each replica reserves.",
    },
}


def join_cluster(flags: SimpleNamespace) -> "Cluster | None":
    if flags.ray is None:
        if flags.replicas or flags.replica_gpus is not None:
            raise click.UsageError("--replicas and --replica-gpus need --ray ADDRESS.")
        return None
    if not flags.models:
        raise click.UsageError("--ray needs a MODEL, since a cluster serves only those that are named.")
    if flags.lock:
        raise click.UsageError("A lock is for one process on one node, so it cannot go with --ray.")
    if flags.memory:
        raise click.UsageError("--memory is for this machine, so it cannot go with --ray. Try --kv-tokens.")
    if math.isnan(gpus := flags.replica_gpus or 0):
        raise click.UsageError("--replica-gpus must be from 0 to 1.")
    if not find_spec("ray"):
        raise click.ClickException("--ray needs Ray Serve: pip install 'runtime-host[ray]'")

    from runtime_host.serving.cluster.deployment import join

    return join(flags.ray, flags.replicas or 1, len({*flags.models}), flags.threads, gpus)
