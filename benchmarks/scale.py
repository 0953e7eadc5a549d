"""Text features through every interface, at a usual size and at ten times that.

python benchmarks/scale.py MODEL [--only WORK] [--sizes 1 10]

The model's context is raised to fit, which spoils its replies and not its speed. The first column computes the prompt.
The others end it with a new word, so they show what each interface adds; Python and `run` find it in the disk tier.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import runtime_host
from runtime_host.routing import resolve

CONTEXT, DISK = 40_960, 8 << 30
COMMAND = Path(sys.executable).with_name("runtime-host")
FLAGS = "--quantize", "q8_0", "--cache-disk", f"{DISK >> 30}GiB"
WORDS = re.findall(r"\b[a-z]{2,7}\b", " ".join(topics.values()))
"""Each is about a token."""
Json = dict[str, Any]


class Work(NamedTuple):
    turns: list[str]
    tools: tuple[Json, ...] = ()
    tokens: int = 1
    clients: int = 1

    def messages(self, tag: str) -> list[Json]:
        turns = [*self.turns[:-1], f"{self.turns[-1]} {tag}"]
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]

    def chat(self, tag: str) -> Json:
        tools = {"tools": [{"type": "function", "function": tool} for tool in self.tools], "tool_choice": "required"}
        return {"messages": self.messages(tag), "max_tokens": self.tokens} | (tools if self.tools else ENDLESS)

    def responses(self, tag: str) -> Json:
        tools = {"tools": [{"type": "function", **tool} for tool in self.tools], "tool_choice": "required"}
        return {"input": self.messages(tag), "max_output_tokens": self.tokens} | (tools if self.tools else ENDLESS)

    def anthropic(self, tag: str) -> Json:
        listed = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self.tools
        ]
        tools = {"tools": listed, "tool_choice": {"type": "any"}}
        return {"messages": self.messages(tag), "max_tokens": self.tokens} | (tools if self.tools else ENDLESS)


ENDLESS = {"ignore_eos": True}
ROUTES = {"/v1/chat/completions": Work.chat, "/v1/responses": Work.responses, "/v1/messages": Work.anthropic}


def text(words: int) -> str:
    start = random.randrange(len(WORDS))
    return " ".join(WORDS[(start + at) % len(WORDS)] for at in range(words))


def tool(number: int) -> Json:
    fields = {"path": {"type": "string"}, f"count_{number}": {"type": "integer"}, "mode": {"enum": ["fast", "safe"]}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    return {"name": f"{random.choice(WORDS)}_{number}", "description": text(12), "parameters": schema}


WARMING = Work(["Hello."], (tool(0),), 16)
WORKS: dict[str, tuple[float, Callable[[int], Work]]] = {
    "prompt tokens": (3200, lambda size: Work([text(size)])),
    "turns": (50, lambda size: Work([text(8) for _ in range(size | 1)])),
    "tools": (10, lambda size: Work([text(8)], tuple(map(tool, range(size))), 16)),
    "reply tokens": (200, lambda size: Work([text(8)], tokens=size)),
    "clients": (25.6, lambda size: Work([text(8)], tokens=32, clients=size)),
}


def post(port: int, path: str, body: Callable[[Work, str], Json], work: Work, tag: str) -> None:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body(work, tag) | {"model": "m", "stream": True}))
        data = (response := connection.getresponse()).read()
        assert response.status == 200 and b'"error":{' not in data, data[-500:]


def call(model: Any, work: Work, tag: str) -> None:
    list(model.stream_chat(**work.chat(tag) | {"tools": list(work.tools)}))


def run(folder: Path, work: Work, tag: str) -> None:
    line = [COMMAND, "run", folder, *FLAGS, "--max-tokens", "1"]
    subprocess.run(line, input=work.messages(tag)[0]["content"], text=True, check=True, capture_output=True)


def seconds(way: Callable[[Work, str], object], work: Work) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(work.clients) as pool:
        list(pool.map(partial(way, work), (str(random.randrange(10**6)) for _ in range(work.clients))))
    return time.perf_counter() - began


def lengthened(model: str, folder: Path) -> Path:
    for file in resolve(model).path.iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((file := folder / "config.json").read_bytes())
    file.unlink()
    file.write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", action="append", choices=WORKS)
    parser.add_argument("--sizes", type=float, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = lengthened(arguments.model, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        line = [COMMAND, "serve", folder, *FLAGS, "--alias", "m", "--port", "0", "--log-level", "warning"]
        server = stack.enter_context(subprocess.Popen(line, stderr=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        port = next(int(found[1]) for line in server.stderr or () if (found := re.search(r":(\d+)/v1", line)))
        ways = [partial(post, port, path, body) for path, body in ROUTES.items()]
        for way in ways:
            way(WARMING, "")
        print("| seconds | first | chat | Responses | Messages | Python | `run`, with its start |")
        for name in arguments.only or WORKS:
            for size in (round(WORKS[name][0] * times) for times in arguments.sizes):
                work = WORKS[name][1](size)
                times = [seconds(way, work) for way in (ways[0], *ways)]
                time.sleep(1 + times[0] / 20)  # For the disk tier, whose files a process lists as it starts.
                with runtime_host.load(folder, quantize="q8_0", cache_disk=DISK) as model:
                    call(model, WARMING, "")
                    times.append(seconds(partial(call, model), work))
                times += [seconds(partial(run, folder), work)] if name == "prompt tokens" else []
                print(f"| {size:,} {name} |", " | ".join(f"{each:.3f}" for each in times), "|", flush=True)


if __name__ == "__main__":
    main()
