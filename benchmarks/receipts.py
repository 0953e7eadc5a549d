"""What receipts cost: python benchmarks/receipts.py MODEL [SECONDS [TOKENS]]

Two servers, with and without receipts, take turns at the same batches of replies. The difference in throughput
is smaller than the noise of most machines, so this also reports the processor time of the two API processes, where
all the work of receipts is done.
"""

import http.client
import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import psutil

from runtime_host.spec import available_threads

BATCH = 16
REPLY_TOKENS = int(sys.argv[3]) if sys.argv[3:] else 128


def start(stack: ExitStack, model: str, receipts: int) -> tuple[psutil.Process, int]:
    flags = "--port", "0", "--context", "1024", "--kv-tokens", "8192", "--draft", "off", "--receipts", str(receipts)
    process = stack.enter_context(subprocess.Popen(["runtime-host", "serve", model, *flags], stderr=subprocess.PIPE))
    stack.callback(process.terminate)
    assert process.stderr
    port = next(match for line in process.stderr if (match := re.search(rb"Serving on .*:(\d+)/v1", line)))
    return psutil.Process(process.pid), int(port[1])


def ask(port: int, number: int) -> None:
    messages = [{"role": "user", "content": f"Tell me fact number {number}."}]
    body = {"messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "seed": number, "stream": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        assert connection.getresponse().read().endswith(b"[DONE]\n\n")


def main(model: str, seconds: float) -> None:
    with ExitStack() as stack, ThreadPoolExecutor(BATCH) as pool:
        servers = {"without": start(stack, model, 0), "with": start(stack, model, 100_000)}

        def turn(name: str) -> float:
            began = time.perf_counter()
            list(pool.map(partial(ask, servers[name][1]), range(BATCH)))
            return time.perf_counter() - began

        def used() -> dict[str, float]:
            return {name: sum(process.cpu_times()[:2]) for name, (process, _) in servers.items()}

        for name in [*servers] * 3:
            turn(name)
        times: dict[str, list[float]] = {name: [] for name in servers}
        before, end = used(), time.monotonic() + seconds
        while time.monotonic() < end:
            for name in ("with", "without", "without", "with"):
                times[name].append(turn(name))
        replies = len(times["with"]) * BATCH
        work = {name: (total - before[name]) / replies for name, total in used().items()}
    for name, each in times.items():
        speed = BATCH * REPLY_TOKENS / statistics.median(each)
        print(f"{name} receipts: {speed:.0f} tokens/s, and {work[name] * 1000:.2f} ms of the API process a reply")
    losses = [100 * (1 - off / on) for on, off in zip(times["with"], times["without"], strict=True)]
    error = statistics.stdev(losses) / len(losses) ** 0.5
    print(f"throughput lost: {statistics.mean(losses):.2f}% ± {error:.2f}%, over {len(losses)} pairs of batches")
    share = (work["with"] - work["without"]) * replies / (sum(times["with"]) * available_threads())
    print(f"the extra processor time is {share:.2%} of the cores' time")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 40)
