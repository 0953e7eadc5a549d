"""What a server costs: the time from the command to the first token, its memory, and its CPU while idle.

python benchmarks/footprint.py MODEL [flags of `runtime-host serve`]

The first start has an empty cache of kernels and weights, and the rest reuse it.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

STARTS, IDLE_SECONDS = 4, 3


def ask(port: int, max_tokens: int) -> None:
    body = {
        "model": sys.argv[1],
        "messages": [{"role": "user", "content": "Tell me a story."}],
        "max_tokens": max_tokens,
    }
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())
    urllib.request.urlopen(request).read()


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(home: str) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("runtime-host"), "serve", *sys.argv[1:], "--port", str(port)]
    began = time.perf_counter()
    server = psutil.Popen(command, env=os.environ | {"RUNTIME_HOST_HOME": home}, stderr=subprocess.DEVNULL)
    try:
        while True:
            try:
                ask(port, 1)
                break
            except urllib.error.URLError as error:
                if not isinstance(error.reason, ConnectionRefusedError) or server.poll() is not None:
                    raise
                time.sleep(0.02)
        first_token = time.perf_counter() - began
        ask(port, 64)
        time.sleep(0.2)
        processes = [server, *server.children()]
        before = cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        idle = cpu_seconds(processes) - before
        resident = " + ".join(f"{process.memory_info().rss / 1e6:.0f}" for process in processes)
    finally:
        server.terminate()
        server.wait()
    return f"first token {first_token:.2f} s, resident {resident} MB, {idle:.2f} s of CPU in {IDLE_SECONDS} s idle"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for start in range(STARTS):
            print("warm:" if start else "cold:", measure(folder), flush=True)
