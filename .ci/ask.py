"""Wait for a server that is starting on loopback, and check one chat reply. Usage: ask.py PID PORT MODEL"""

import json
import os
import sys
import time
from urllib.request import ProxyHandler, Request, build_opener

PATIENCE = 600
"""Seconds. A first start downloads the model and compiles the kernels."""

pid, port, model = sys.argv[1:]
address = f"http://127.0.0.1:{port}"
direct = build_opener(ProxyHandler({}))
deadline = time.monotonic() + PATIENCE

while True:
    try:
        direct.open(f"{address}/health", timeout=PATIENCE).close()
        break
    except OSError as error:
        if time.monotonic() > deadline:
            sys.exit(f"The server was not healthy after {PATIENCE} s: {error}")
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        sys.exit("The server exited before it was healthy.")
    time.sleep(0.5)

messages = [{"role": "user", "content": "What is the capital of France?"}]
body = json.dumps({"model": model, "messages": messages, "temperature": 0, "max_tokens": 24}).encode()
request = Request(f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"})
with direct.open(request, timeout=PATIENCE) as response:
    reply = json.load(response)["choices"][0]["message"]["content"]
if "Paris" not in reply:
    sys.exit(f"The reply does not name Paris: {reply!r}")
print(f"Served without torch: {reply!r}")
