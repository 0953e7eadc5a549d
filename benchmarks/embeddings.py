"""Embeddings of mixed lengths, against each CPU back end of sentence-transformers. All take turns on the same cores.

python benchmarks/embeddings.py MODEL TEXT_FILE [--peer PYTHON] [--exports FOLDER]
python benchmarks/embeddings.py MODEL TEXT_FILE --interfaces

The peer's interpreter needs `sentence-transformers[onnx,openvino]`, which holds transformers below the version that
this project needs. Both sides are timed from strings to vectors. With --interfaces there is no peer: it times requests
of several sizes in q8_0, from Python and through OpenAI's client.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any

import numpy as np

PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "torch": ("torch", {}),
    "ONNX Runtime": ("onnx", {}),
    "OpenVINO": ("openvino", {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}}),
    "OpenVINO, its own choice of precision": ("openvino", {}),
}
IN_FLOAT32 = list(PEERS)[:3]
NO_TELEMETRY = {"CI": "true"}
"""OpenVINO's switch."""
SETTLE_SECONDS = 0.2
"""For the last one's threads to stop spinning."""


def mixed_texts(file: Path, count: int) -> list[str]:
    """Titles, sentences and whole paragraphs."""
    lines = [line.strip() for line in file.read_text("utf-8").splitlines() if line.strip()]
    rng = random.Random(0)
    return [line if rng.random() < 0.5 else rng.choice(line.split(". ")) for line in rng.choices(lines, k=count)]


def be_the_peer(link: Connection) -> None:
    from sentence_transformers import SentenceTransformer

    name, exports, batch = link.recv()
    models = {}
    for label, (backend, settings) in PEERS.items():
        if not (folder := exports / backend).exists():
            SentenceTransformer(name, device="cpu", backend=backend).save_pretrained(str(folder))
        models[label] = SentenceTransformer(str(folder), device="cpu", backend=backend, model_kwargs=settings)
    while turn := link.recv():
        link.send(models[turn[0]].encode(turn[1], batch_size=batch))


def race(entrants: dict[str, Callable[[list[str]], Any]], texts: list[str], rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in entrants}
    vectors = {name: run(texts[:32]) for name, run in entrants.items()}
    for _ in range(rounds):
        for name, run in entrants.items():
            time.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            vectors[name] = run(texts)
            seconds[name].append(time.perf_counter() - began)
    units = {name: rows / np.linalg.norm(rows, axis=1, keepdims=True) for name, rows in vectors.items()}
    best = min(median(seconds[name]) for name in IN_FLOAT32)
    print("| | texts/s | times the best peer in float32 | worst cosine to torch |\n|---|---|---|---|")
    for name in entrants:
        taken, cosine = median(seconds[name]), (units[name] * units["torch"]).sum(1, np.float64).min()
        print(f"| {name} | {len(texts) / taken:.0f} | {best / taken:.2f} | {cosine:.6f} |")


def time_interfaces(name: str, file: Path) -> None:
    from openai import OpenAI

    import runtime_host

    command = "runtime-host", "serve", name, "--port", "0", "--quantize", "q8_0", "--log-level", "warning"
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        address = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+/v1", line)))
        client = stack.enter_context(OpenAI(base_url=address, api_key="none"))
        model = stack.enter_context(runtime_host.load(name, quantize="q8_0"))
        ways = {
            "Python": partial(model.embed, truncate=True),
            "HTTP": lambda texts: client.embeddings.create(model=name, input=texts, extra_body={"truncate": True}),
        }
        sizes = [(["How is green tea made?"], 200), (mixed_texts(file, 200), 5), (mixed_texts(file, 2000), 1)]
        print("| ms | 1 text | 200 | 2,000 |\n|---|---|---|---|")
        for way, run in ways.items():
            times = [median(repeat(partial(run, texts), number=1, repeat=rounds)) for texts, rounds in sizes]
            print(f"| {way} |", *(f"{1000 * seconds:,.1f} |" for seconds in times))


def main() -> None:
    import runtime_host

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--peer", default=sys.executable, help="the interpreter that has sentence-transformers")
    parser.add_argument("--exports", type=Path, help="where to keep the peer's exported models")
    parser.add_argument("--batch", type=int, default=8, help="the peer's batch size; 8 beats its own 32 here")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--interfaces", action="store_true")
    arguments = parser.parse_args()
    if arguments.interfaces:
        return time_interfaces(arguments.model, arguments.text)
    ours, theirs = Pipe()

    def ask(label: str, texts: list[str]) -> Any:
        ours.send((label, texts))
        return ours.recv()

    with ExitStack() as stack:
        exports = arguments.exports or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [arguments.peer, __file__, "--link", str(theirs.fileno())]
        stack.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | NO_TELEMETRY))
        stack.callback(ours.send, None)
        theirs.close()
        ours.send((arguments.model, exports, arguments.batch))
        entrants: dict[str, Callable[[list[str]], Any]] = {label: partial(ask, label) for label in PEERS}
        for quantize in (None, "q8_0"):
            model = stack.enter_context(runtime_host.load(arguments.model, quantize=quantize))
            entrants[f"runtime-host, {model.info.precision}"] = partial(model.embed, truncate=True)
        race(entrants, mixed_texts(arguments.text, arguments.texts), arguments.rounds)


if __name__ == "__main__":
    be_the_peer(Connection(int(sys.argv[2]))) if sys.argv[1:2] == ["--link"] else main()
