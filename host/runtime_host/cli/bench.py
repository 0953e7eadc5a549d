"""`runtime-host bench`."""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import click

import runtime_host

from .checking import JSON_FLAG
from .group import Sectioned
from .options import COUNT, SMALL_MODEL, examples, model_flags, stay_light

if TYPE_CHECKING:
    from runtime_host.chat.local import LocalModel

OPENINGS = (
    "The history of the printing press begins",
    "Here is a Python function that merges two sorted lists:",
    "Dear neighbour, I am writing about the tree between our gardens.",
    "To bake a loaf of rye bread, first",
)
BANDWIDTH_BYTES = 1 << 30
"""Far more than any processor's caches."""


@click.command(
    cls=Sectioned,
    context_settings={"default_map": {"draft": "off"}},
    epilog=examples(f"bench {SMALL_MODEL}", "bench ./model --quantize q4_0 --batch 8 --json"),
)
@click.argument("model")
@click.option("--prompt-tokens", default=1024, show_default=True, help="The length of the prefill.", **COUNT)
@click.option("--reply-tokens", default=128, show_default=True, help="The length of each reply.", **COUNT)
@click.option("--batch", default=16, show_default=True, help="Replies at once.", **COUNT)
@click.option("--rounds", default=3, show_default=True, help="Report the median of this many.", **COUNT)
@JSON_FLAG
@model_flags
def bench(
    model: str, prompt_tokens: int, reply_tokens: int, batch: int, rounds: int, as_json: bool, **options: Any
) -> None:
    """Time a model: prefill, decode and batched decode. Decode is compared with this machine's memory bandwidth."""
    stay_light()
    from runtime_host.spec import available_threads, progress

    threads = options["threads"] or available_threads()
    with runtime_host.load(model, **options) as loaded:
        _generate(loaded, ["Hello"], 2)
        measured = [
            {
                "prefill_tokens_per_second": _prefill(loaded, prompt_tokens),
                "decode_tokens_per_second": _generate(loaded, [OPENINGS[number % len(OPENINGS)]], reply_tokens),
                "batch_tokens_per_second": _generate(
                    loaded, [OPENINGS[n % len(OPENINGS)] for n in range(batch)], reply_tokens
                ),
                "bandwidth_bytes_per_second": _bandwidth(threads),
            }
            for number in progress(range(rounds), "Timing")
        ]
        info, backend, strategy = loaded.info, loaded.backend, loaded.strategy
    figures = {name: statistics.median(each[name] for each in measured) for name in measured[0]}
    prefill, decode, batched, bandwidth = figures.values()
    # With drafts, a step gives several tokens, so tokens no longer count the bytes that were read.
    share = decode * info.step_bytes / bandwidth if info.step_bytes and not strategy else None
    if as_json:
        setup = {"model": model, "backend": backend, "arithmetic_id": info.arithmetic_id, "drafts": strategy}
        click.echo(json.dumps(setup | figures | {"bandwidth_share": share}, indent=2))
        return
    click.echo(f"{model} on {backend}, {info.precision}, {threads} threads, drafts {strategy or 'off'}")
    for label, rate in ((f"prefill of {prompt_tokens}", prefill), ("decode", decode), (f"batch of {batch}", batched)):
        click.echo(f"{label:<20}{rate:>10,.1f} tok/s")
    reached = f", of which decode reaches {share:.0%}" if share else ""
    click.echo(f"{'memory bandwidth':<20}{bandwidth / 1e9:>10,.1f} GB/s{reached}")


def _prefill(model: "LocalModel", tokens: int) -> float:
    prompt, began = random.choices(range(model.info.vocabulary), k=tokens), time.perf_counter()
    model.complete(prompt, max_tokens=1)
    return tokens / (time.perf_counter() - began)


def _generate(model: "LocalModel", prompts: list[str], tokens: int) -> float:
    began = time.perf_counter()
    reply = model.complete(prompts, max_tokens=tokens, ignore_eos=True, temperature=0.7, top_k=40)
    return reply.usage.completion_tokens / (time.perf_counter() - began)


def _bandwidth(threads: int) -> float:
    """The best of a few passes in which each thread reads its own part of a large array."""
    import numpy as np

    from runtime_host.spec import available_bytes

    parts = np.array_split(np.ones(min(BANDWIDTH_BYTES, available_bytes() // 2) // 8, np.int64), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - began)
    return float(sum(part.nbytes for part in parts) / min(seconds))
