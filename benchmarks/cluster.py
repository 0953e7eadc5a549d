"""What Ray costs: python benchmarks/cluster.py MODEL [ROUNDS]

It starts a cluster on loopback. Servers with and without it, given the same cores, take turns, and medians are shown.
Last, one of two replicas is killed under 16 streams.
"""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.cluster import PRIVATE, cluster
from support.keys import admin_headers
from support.servers import Server, eventually, serving

FLAGS = "--backend", "cpu_amx", "--quantize", "q8_0", "--context", 1024, "--kv-tokens", 16384, "--draft", "off"
CHATS = 16


def chat(server: Server, number: int, tokens: int) -> list[float]:
    """When it was sent, and when each piece of text came."""
    messages = [{"role": "user", "content": f"Tell me fact number {number}."}]
    body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "seed": number, "stream": True}
    times = [time.perf_counter()]
    with closing(server.send("/v1/chat/completions", body)) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                times.append(time.perf_counter())
    return times


def measure(server: Server, pool: ThreadPoolExecutor) -> dict[str, float]:
    first = statistics.median(times[1] - times[0] for times in (chat(server, 0, 1) for _ in range(9)))
    alone, began = chat(server, 0, 128), time.perf_counter()
    list(pool.map(chat, [server] * CHATS, range(CHATS), [64] * CHATS))
    return {
        "first token, ms": first * 1000,
        "one chat, tokens/s": 128 / (alone[-1] - alone[0]),
        f"{CHATS} chats, tokens/s": CHATS * 64 / (time.perf_counter() - began),
    }


def main(model: str, rounds: int) -> None:
    os.environ.update(PRIVATE)
    with ExitStack() as stack, ThreadPoolExecutor(CHATS) as pool:
        ray, servers = stack.enter_context(cluster(os.environ, cpus=3)), {}
        for name, flags in {
            "plain, 1 thread": ["--threads", 1],
            "1 replica of 1 thread": ["--threads", 1, "--ray", ray.address],
            "plain, 2 threads": ["--threads", 2],
            "2 replicas of 1 thread": ["--threads", 1, "--ray", ray.address, "--replicas", 2],
        }.items():
            began = time.perf_counter()
            servers[name] = server = stack.enter_context(serving(model, *FLAGS, *flags))
            print(f"{name}: started in {time.perf_counter() - began:.1f} s")
        figures = defaultdict(list)
        for _ in range(rounds):
            for name, each in servers.items():
                for figure, value in measure(each, pool).items():
                    figures[figure, name].append(value)
        for (figure, name), values in sorted(figures.items()):
            print(f"{figure:20} {name:24} {statistics.median(values):7.1f}  ({min(values):.1f} to {max(values):.1f})")

        def replicas() -> int:
            return server.call("/admin/stats", None, admin_headers())[1]["models"][model]["replicas"]

        workers = [each for each in ray.processes() if "runtime_host.serving" in each.info["cmdline"]]
        running = pool.map(chat, [server] * CHATS, range(CHATS), [128] * CHATS)
        time.sleep(0.5)
        max(workers, key=lambda each: each.create_time()).parent().kill()
        killed = time.perf_counter()
        pause = max(later - earlier for times in running for earlier, later in pairwise(times[1:]))
        eventually(lambda: replicas() == 2)
        print(f"after a kill: the longest pause is {pause:.2f} s; replaced in {time.perf_counter() - killed:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 5)
