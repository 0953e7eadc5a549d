"""A real Ray cluster of one node, which listens on loopback and calls nothing else. Run this file to be its head."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: use loopback, and look for no route to the internet.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Else Ray writes one into the user's home.
}


class Cluster(NamedTuple):
    address: str
    head: psutil.Process

    def processes(self):
        """Each has `info`, with its "cmdline" and its "net_connections"."""
        found = [self.head, *self.head.children(recursive=True)]
        for each in found:
            each.info = {"cmdline": [], "net_connections": []}
            with suppress(psutil.NoSuchProcess):
                each.info = {"cmdline": each.cmdline(), "net_connections": each.net_connections()}
        return found


@contextmanager
def cluster(environment, cpus=2, python=sys.executable):
    """All that joins it needs PRIVATE too."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        line, pipes = (
            [python, "-P", __file__, folder, str(cpus)],
            dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
        )
        with subprocess.Popen(line, env=environment | PRIVATE, text=True, **pipes) as process:
            head = psutil.Process(process.pid)
            try:
                address = process.stdout.readline().strip()
                assert address.startswith("127.0.0.1:"), address
                yield Cluster(address, head)
            finally:
                for each in [head, *head.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


if __name__ == "__main__":
    import ray
    from ray._private.node import Node

    # Even with no dashboard and no reporting, this would start a process that asks cloud metadata addresses.
    assert Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    os.environ["RAY_TMPDIR"] = sys.argv[1]
    context = ray.init(
        "local",
        num_cpus=int(sys.argv[2]),
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=80 << 20,
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
