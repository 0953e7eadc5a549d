"""Serving through metal_mlx or litert, against calling mlx-lm or LiteRT-LM directly.

python benchmarks/against_library.py MODEL [--tokens N] [--filler N] [--rounds N] [--draft off]

MODEL is a folder or a .litertlm file. The two sides take turns at one greedy chat, from an empty cache each time. A
turn is timed from the request to the last token, over HTTP on our side.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from runtime_host.spec import available_threads

Chat = Callable[[], int]
"""Answers, and returns how many tokens it drew."""


@contextmanager
def server(model: str, backend: str, draft: str) -> Iterator[Callable[..., dict]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(path: str, **body: object) -> dict:
        data = json.dumps({"model": model, **body}).encode()
        return json.load(urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data)))

    command = [Path(sys.executable).with_name("runtime-host"), "serve", model, "--backend", backend, "--draft", draft]
    with subprocess.Popen([*command, "--port", str(port)]) as process:
        try:
            while process.poll() is None:
                with suppress(urllib.error.URLError):
                    post("/tokenize", prompt="ready")
                    break
                time.sleep(0.1)
            yield post
        finally:
            process.terminate()


@contextmanager
def through_mlx_lm(model: str, prompt: list[int], tokens: int) -> Iterator[Chat]:
    import mlx_lm

    network, tokenizer = mlx_lm.load(model)
    yield lambda: [*mlx_lm.stream_generate(network, tokenizer, prompt, max_tokens=tokens)][-1].generation_tokens


@contextmanager
def through_litert_lm(model: str, prompt: list[int], tokens: int) -> Iterator[Chat]:
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    delegate, greedy = litert_lm.Backend.CPU(thread_count=available_threads()), litert_lm.SamplerConfig(top_k=1)
    with tempfile.TemporaryDirectory() as folder, litert_lm.Engine(model, delegate, cache_dir=folder) as engine:
        text = engine.detokenize(prompt[prompt[0] == engine.bos_token_id :])

        def chat() -> int:
            with engine.create_session(
                apply_prompt_template=False, sampler_config=greedy, max_output_tokens=tokens
            ) as session:
                session.run_prefill([text])
                return len(engine.tokenize(session.run_decode().texts[0]))

        yield chat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64, help="in the reply")
    parser.add_argument("--filler", type=int, default=0, help="sentences to lengthen the prompt with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--draft", default="auto")
    given = parser.parse_args()
    backend, library = ("litert", through_litert_lm) if Path(given.model).is_file() else ("metal_mlx", through_mlx_lm)
    filler = "".join(f"On day {day} the ship sailed on. " for day in range(given.filler))
    messages, salts = [{"role": "user", "content": f"{filler}Write a long story about a lighthouse keeper."}], count()

    with server(given.model, backend, given.draft) as post:

        def served() -> int:
            settings = {"temperature": 0, "max_tokens": given.tokens, "cache_salt": str(next(salts))}
            return post("/v1/chat/completions", messages=messages, **settings)["usage"]["completion_tokens"]

        prompt = post("/tokenize", messages=messages)["tokens"]
        with library(given.model, prompt, given.tokens) as direct:
            seconds: dict[Chat, list[float]] = {direct: [], served: []}
            for _ in range(1 + given.rounds):
                for chat, taken in seconds.items():
                    began = time.perf_counter()
                    if (drawn := chat()) != given.tokens:
                        sys.exit(f"A reply had {drawn} tokens. Choose another --tokens, so that the work is the same.")
                    taken.append(time.perf_counter() - began)
    theirs, ours = (statistics.median(taken[1:]) for taken in seconds.values())
    print(f"{backend}, {len(prompt)} + {given.tokens} tokens, median of {given.rounds} after a warm-up")
    print(f"direct {theirs:.3f} s, served {ours:.3f} s, served / direct {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
