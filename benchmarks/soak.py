"""A mixed soak: many clients, two models, and an operator who stops and activates the second.

python benchmarks/soak.py [--minutes 10] [--clients 200] [--models FIRST SECOND] [flags of `runtime-host serve`]

It fails unless every request is answered or refused with a typed error, nothing is held at the end, and memory is flat.
The first model stays loaded throughout, so that a leak in its worker would show.
"""

import argparse
import json
import os
import random
import re
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from statistics import median
from typing import Any

import psutil

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = "--kv-tokens", "8192", "--context", "2048", "--max-queue", "96", "--queue-timeout", "30"
"""Pools that fill early, and limits that 200 clients reach."""
PATIENCE_SECONDS = 180
SAMPLES, ROWS = 120, 12
MOST_GROWTH = 0.03
"""From the median of the run's middle third to that of its last."""
WORDS = ["river", "stone", "lantern", "harbour", "winter", "garden", "signal", "copper", "meadow", "engine", "letter"]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
ENDINGS = b"data: [DONE]", b"event: message_stop", b"event: response.completed", b"event: response.incomplete"
REFUSALS = {429: {"queue_full"}, 503: {"queue_timeout", "model_stopped"}}
"""The codes that this load can rightly meet. Anthropic's errors have a type and no code."""

Json = dict[str, Any]


def request(rng: random.Random, model: str) -> tuple[str, Json]:
    """A few system prompts are shared, as those of agents are."""
    shared = " ".join(random.Random(rng.randrange(8)).choices(WORDS, k=60))
    text = "Write about " + " ".join(rng.choices(WORDS, k=rng.choice([2, 8, 30])))
    turns, tokens = [{"role": "user", "content": text}], rng.choice([4, 16, 32])
    chat = {"messages": [{"role": "system", "content": shared}, *turns], "max_tokens": tokens}
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA | {"title": str(rng.random())}}}
    path, body = rng.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"n": 2, "logprobs": True}),
            ("/v1/chat/completions", chat | {"response_format": schema}),
            ("/v1/completions", {"prompt": text, "max_tokens": tokens}),
            ("/v1/messages", {"system": shared, "messages": turns, "max_tokens": tokens}),
            ("/v1/responses", {"instructions": shared, "input": text, "max_output_tokens": max(16, tokens)}),
        ]
    )
    priority = rng.choice(["background", "normal", "interactive"])
    return path, body | {"model": model, "stream": rng.random() < 0.6, "priority": priority}


def verdict(response: HTTPResponse, streamed: bool, wrong: bool) -> str:
    """One that begins with FAULT is neither an answer nor a refusal that is due."""
    data, status = response.read(), response.status
    if status == 200 and not wrong:
        if any(ending in data for ending in ENDINGS) if streamed else "usage" in json.loads(data):
            return "answered"
        data, status = data.rpartition(b"data: ")[2], 503
    error = json.loads(data)["error"]
    kind = error.get("code") or error["type"]
    timed_out = "--queue-timeout" in error["message"]
    due = kind in REFUSALS.get(status, ()) or (status in REFUSALS and "code" not in error) or timed_out
    return f"refused: {response.status} {kind}" if due or (wrong and status == 400) else f"FAULT: {status} {error}"


class Soak:
    def __init__(self, port: int, key: str, models: list[str]) -> None:
        self.port, self.key, self.models = port, key, models
        self.over, self.outcomes, self._counting = threading.Event(), Counter[str](), threading.Lock()

    def send(self, path: str, body: Json | None = None) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        headers = {"authorization": f"Bearer {self.key}"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return connection

    def admin(self, body: Json | None = None) -> Any:
        with closing(self.send("/admin/models", body)) as connection:
            return json.load(connection.getresponse())

    def cards(self) -> list[Json]:
        return [each for each in self.admin()["data"] if each["id"] in self.models]

    def count(self, outcome: str) -> None:
        with self._counting:
            self.outcomes[outcome] += 1

    def client(self, seed: int) -> None:
        rng = random.Random(seed)
        while not self.over.wait(rng.uniform(0, 2)):
            path, body = request(rng, self.models[rng.random() < 0.25])
            luck = rng.random()
            try:
                with closing(self.send(path, body | ({"temperature": -1} if luck < 0.03 else {}))) as connection:
                    if luck > 0.9:
                        time.sleep(rng.uniform(0, 3))
                        self.count("hung up")
                    else:
                        self.count(verdict(connection.getresponse(), body["stream"], luck < 0.03))
            except (OSError, HTTPException, ValueError, LookupError) as error:
                self.count(f"FAULT: {path} {error!r}")

    def operator(self) -> None:
        """Each command waits for the last to be carried out."""
        while not self.over.wait(4):
            card = self.cards()[1]
            if action := {"active": "stop", "stopped": "activate"}.get(card["phase"]):
                command = {"model": card["id"], "action": action, "expectedRevision": card["revision"]}
                answer = self.admin(command | {"operationId": secrets.token_hex(8)})
                self.count(f"operator: {action}" if "control" in answer else f"FAULT: {answer}")
                self.over.wait(10 if action == "activate" else 0)


def megabytes(pid: int | None) -> float:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).memory_info().rss / 1e6 if pid else 0
    return 0


def run(soak: Soak, server: psutil.Process, clients: int, seconds: float) -> list[str]:
    """Returns what is wrong."""
    threads = [threading.Thread(target=soak.client, args=[seed], daemon=True) for seed in range(clients)]
    threads.append(threading.Thread(target=soak.operator, daemon=True))
    began, samples = time.monotonic(), []
    for thread in threads:
        thread.start()
    print("seconds  answered  loads  server MB  first MB  second MB")
    for index in range(1, SAMPLES + 1):
        time.sleep(max(0, began + seconds * index / SAMPLES - time.monotonic()))
        cards = soak.cards()
        samples.append(sizes := [megabytes(pid) for pid in (server.pid, *(card["pid"] for card in cards))])
        if index % (SAMPLES // ROWS) == 0:
            figures = time.monotonic() - began, soak.outcomes["answered"], sum(card["loads"] for card in cards), *sizes
            print("{:7.0f}  {:8}  {:5}  {:9.0f}  {:8.0f}  {:9.0f}".format(*figures), flush=True)
    soak.over.set()
    for thread in threads:
        thread.join()
    time.sleep(1)
    for outcome, count in sorted(soak.outcomes.items()):
        print(f"{count:8,}  {outcome}")
    problems = [outcome for outcome in soak.outcomes if outcome.startswith("FAULT")]
    cards = soak.cards()
    problems += [f"{each['id']} is still held" for each in cards if each["activeRequests"] or each["waitingRequests"]]
    if not soak.outcomes["answered"] or cards[0]["loads"] != 1 or cards[1]["loads"] < 2:
        problems.append("it needs answers, one load of the first model, and several of the second")
    thirds = [samples[SAMPLES * third // 3 : SAMPLES * (third + 1) // 3] for third in (1, 2)]
    # Like with like, since the server holds the second model's tokenizer only while that is loaded.
    parts = ([[row for row in rows if bool(row[2]) == loaded] for rows in thirds] for loaded in (True, False))
    alike = next(filter(all, parts), thirds)
    for column, name in enumerate(["the server", "the first worker"]):
        before, after = (median(row[column] for row in rows) for rows in alike)
        print(f"Memory of {name}: {before:.0f} MB in the middle third, {after:.0f} MB in the last.")
        if after > before * (1 + MOST_GROWTH):
            problems.append(f"the memory of {name} grew by over {MOST_GROWTH:.0%}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--models", nargs=2, default=MODELS)
    given, flags = parser.parse_known_args()
    key = secrets.token_hex()
    command = [Path(sys.executable).with_name("runtime-host"), "serve", *given.models, "--port", "0", *FLAGS, *flags]
    with tempfile.NamedTemporaryFile() as file:
        log, environment = Path(file.name), os.environ | {"RUNTIME_HOST_ADMIN_KEY": key}
        server = psutil.Popen(command, env=environment, stderr=file)
        try:
            while not (serving := re.search(r"Serving on \S+:(\d+)/v1", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            problems = run(Soak(int(serving[1]), key, given.models), server, given.clients, 60 * given.minutes)
            workers = server.children(recursive=True)
        finally:
            server.terminate()
            status = server.wait()
        problems += [line for line in log.read_text().splitlines() if "Traceback" in line or '"level":"error"' in line]
    if status or psutil.wait_procs(workers, 5)[1]:
        problems.append(f"the server ended with status {status}, or left a worker behind")
    print("\n".join(problems[:20]) or "Every request was answered or refused with a typed error, and memory is flat.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
