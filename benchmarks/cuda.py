"""Verifies the cuda backend, checks that it is exact, and times it beside transformers, all within eight minutes.

python benchmarks/cuda.py [--rehearse]

The weights are random, at real models' shapes, so it needs no network. It runs from a checkout that is not installed.
With --rehearse it needs no GPU: tiny models go through Triton's interpreter, and the times mean nothing.
"""

# ruff: noqa: E402

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

REHEARSING = "--rehearse" in sys.argv
# This file's own folder must go, or it would stand in for NVIDIA's package named cuda.
sys.path[:1] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("host", "plugins/cuda", "tests")]
os.environ.update(TRITON_INTERPRET=str(int(REHEARSING)), HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runtime_host.executor import open_engine
from runtime_host.executor.lowering import lower
from runtime_host.models import load_model
from runtime_host.scheduler import Job, Scheduler
from runtime_host.spec import Artifact, Generation, Options, Sampling, available_threads
from runtime_host.verify.checks import Checker
from runtime_host.verify.miniature import miniature
from runtime_host.verify.signatures import check_names
from runtime_host.verify.specimens import specimens
from runtime_host_cuda import CudaBackend

FIELDS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
FIELDS += "head_dim", "vocab_size"
MODELS = {
    "Llama-3.2-1B": ("llama", (16, 2048, 8192, 32, 8, 64, 128256), 1),
    "Qwen3-1.7B": ("qwen3", (28, 2048, 6144, 16, 8, 128, 151936), 64),
}
"""Each with the batch that its target is for."""
PROMPT, REPLY, LONG, CROWD, ROUNDS, STEPS = 128, 256, 2048, 24, 3, 16
CHECKING_SECONDS, SECONDS = 240, 450
PLACE = "cuda"
if REHEARSING:
    MODELS = {"tiny": ("qwen3", (1, 64, 96, 2, 1, 32, 131), 2)}
    PROMPT, REPLY, LONG, CROWD, ROUNDS, PLACE = 4, 4, 20, 2, 1, "cpu"
GREEDY, NUCLEUS = Sampling(temperature=0), Sampling(temperature=0.7, top_k=20, top_p=0.9)


def open_device(options):
    if REHEARSING:
        from runtime_host_cuda.device import CudaDevice
        from support.interpreter import Interpreted

        return CudaDevice(Interpreted(), options)
    return CudaBackend().targets(options)[0].open()


def scheduler_for(folder, **settings):
    options = Options(context=2 * LONG, kv_tokens=16 * LONG, **settings)
    engine = open_engine(open_device(options), Artifact(folder), options)
    return Scheduler(engine), engine.describe()


def save_model(folder, model_type, sizes):
    fields = dict(zip(FIELDS, sizes, strict=True)) | {"max_position_embeddings": 8192, "tie_word_embeddings": True}
    with torch.device(PLACE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields), dtype=torch.bfloat16)
    model.save_pretrained(folder)


def verify(source):
    """The host's own checks, of a model's kernels or of the specimen with this number."""
    device = open_device(Options())
    graph = specimens(device)[source] if isinstance(source, int) else lower(load_model(source).sampler, device)
    checker, names = Checker(device, miniature(graph, 0), 0), check_names(graph)
    checks = {name: checker.check(name) for name in (names[-1:] if REHEARSING else names)}
    for name, check in checks.items():
        assert check.status == "pass", f"{name}: {check.report}"
        assert check.invariant, f"{name} depends on the batch"
    return f"{len(checks)} checks pass"


def jobs(count, prompt, reply, sampling, seed, alternatives=None):
    rng = np.random.default_rng(seed)
    return [
        Job(n, rng.integers(131, size=prompt).tolist(), Generation(reply, sampling, n, alternatives=alternatives))
        for n in range(count)
    ]


def run(scheduler, batch):
    """Each job's tokens, the seconds until every job had its first, and the seconds in all."""
    tokens, began, first = {job.id: [] for job in batch}, time.perf_counter(), None
    for job in batch:
        scheduler.submit(job)
    while scheduler.busy:
        for emit, _ in scheduler.step(STEPS):
            assert not emit.error, emit.error
            tokens[emit.lane] += emit.tokens
        first = first or (all(tokens.values()) and time.perf_counter() - began)
    return tokens, first, time.perf_counter() - began


def exactness(folder):
    """Tokens and logprobs alone and launched step by step, against a crowd with graphs, overlap and then the cache."""
    batch = jobs(CROWD, LONG // 3, REPLY // 8 + 3, NUCLEUS, 0, alternatives=2)
    batch = [job._replace(prompt=job.prompt[: len(job.prompt) // (job.id + 1)]) for job in batch]
    plainest, _ = scheduler_for(folder, cuda_graph=False, overlap_schedule=False, max_lanes=1)
    alone, (scheduler, _) = run(plainest, batch[:: max(CROWD // 4, 1)])[0], scheduler_for(folder)
    for way in ("in a crowd", "from the cache"):
        assert alone.items() <= run(scheduler, batch)[0].items(), f"replies differ {way}"
    return f"{len(alone)} replies are the same alone, in a crowd and from the cache"


def bandwidth():
    """In bytes a second: the better of reading, and of copying with both directions counted."""
    x = torch.ones(1 << (16 if REHEARSING else 29), device=PLACE)
    y, rates = torch.empty_like(x), []
    for move, passes in [(x.sum, 1), (lambda: y.copy_(x), 2)] * 3:
        began = time.perf_counter()
        for _ in range(20):
            move()
        y[0].item()
        rates.append(20 * passes * x.nbytes / (time.perf_counter() - began))
    return max(rates)


def ours(folder, count, sampling=GREEDY, **settings):
    scheduler, info = scheduler_for(folder, **settings)
    times = [run(scheduler, jobs(count, PROMPT, REPLY, sampling, seed))[1:] for seed in range(ROUNDS + 1)][1:]
    prefill = min(run(scheduler, jobs(1, LONG, 1, GREEDY, seed))[2] for seed in range(9, 10 + ROUNDS))
    step = statistics.median(whole - first for first, whole in times) / (REPLY - 1)
    return {
        "tok/s": count * REPLY / statistics.median(whole for _, whole in times),
        "us a step": step * 1e6,
        "GB/s of weights": info.step_bytes / step / 1e9,
        "prefill tok/s": LONG / prefill,
    }


def theirs(folder, count):
    """With a static cache on a GPU, `generate` runs its steps through torch.compile and CUDA graphs."""
    model, times = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(PLACE), []
    for _ in range(2 + ROUNDS):
        prompts, began = torch.randint(131, (count, PROMPT), device=PLACE), time.perf_counter()
        lengths = {"min_new_tokens": REPLY, "max_new_tokens": REPLY, "attention_mask": torch.ones_like(prompts)}
        model.generate(prompts, do_sample=False, cache_implementation="static", pad_token_id=0, **lengths).cpu()
        times.append(time.perf_counter() - began)
    return {"tok/s": count * REPLY / statistics.median(times[2:])}


def gather(tasks, processes, deadline):
    """Each task has a process of its own, since one fault on a GPU spoils all that follows it. None marks a failure."""
    results = dict.fromkeys(tasks)
    with multiprocessing.get_context("spawn").Pool(processes, maxtasksperchild=1) as pool:
        started = {name: pool.apply_async(*task) for name, task in tasks.items()}
        for name, task in started.items():
            try:
                results[name] = shown = task.get(max(deadline - time.monotonic(), 0))
                if isinstance(shown, dict):
                    shown = ", ".join(f"{value:,.0f} {unit}" for unit, value in shown.items())
            except multiprocessing.TimeoutError:
                shown = "FAILED: out of time"
            except Exception as error:
                shown = f"FAILED: {error!r}\n{error.__cause__}"
            print(f"{name}: {shown}", flush=True)
    return results


def main(scratch):
    began, folders = time.monotonic(), {name: scratch / name for name in MODELS}
    if not REHEARSING and (verdict := CudaBackend().probe()) is not True:
        sys.exit(verdict)
    device = open_device(Options())
    print("a rehearsal" if REHEARSING else torch.cuda.get_device_name(), device.arithmetic_id, torch.__version__)
    for name, (model_type, sizes, _) in MODELS.items():
        save_model(folders[name], model_type, sizes)
    limit = bandwidth() / 1e9
    print(f"memory: {limit:,.0f} GB/s", flush=True)
    torch.cuda.empty_cache()

    checks = {f"{name}, exactness": (exactness, [folder]) for name, folder in folders.items()}
    timings = {
        f"{name}, batch {count}{suffix}": (timer, [folders[name], count])
        for suffix, timer in (("", ours), (", transformers", theirs))
        for name, (_, _, count) in MODELS.items()
    }
    if not REHEARSING:
        # These runs only fill torch.compile's cache, while the processor has cores to spare.
        checks |= {f"{name}, warming up": task for name, task in timings.items() if task[0] is theirs}
        checks |= {f"{name}, kernels": (verify, [folder]) for name, folder in folders.items()}
    checks |= {f"specimen {n}": (verify, [n]) for n in ([1] if REHEARSING else range(len(specimens(device))))}
    first = next(iter(MODELS))
    variants = {"top-k and top-p": {"sampling": NUCLEUS}, "q8_0": {"quantize": "q8_0"}}
    variants |= {"no overlap": {"overlap_schedule": False}, "no graphs": {"cuda_graph": False}}
    if not REHEARSING:
        timings |= {f"{first}, batch 1, {name}": (ours, [folders[first], 1], how) for name, how in variants.items()}

    results = gather(checks, available_threads(), began + CHECKING_SECONDS) | gather(timings, 1, began + SECONDS)
    for name, (_, _, count) in MODELS.items():
        found, peer = (results[f"{name}, batch {count}{suffix}"] for suffix in ("", ", transformers"))
        if found:
            share = f"{found['GB/s of weights'] / limit:.0%} of the memory's bandwidth"
            print(
                f"{name}, batch {count}: {share}",
                f"and {found['tok/s'] / peer['tok/s']:.2f}x transformers" if peer else "",
            )
    print(f"{time.monotonic() - began:.0f} s in all")
    return any(result is None for name, result in results.items() if not name.endswith("warming up"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
