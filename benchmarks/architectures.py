"""How near each architecture comes to the processor's limits: a few layers at a published model's shapes, on cpu_amx.

python benchmarks/architectures.py FORMAT [MODEL...]

The weights are random and the vocabulary is small, so nothing is downloaded and the layers take all the time. Prefill
counts the products that it runs. Decode's bound is the time to read the weights that a token needs.
"""

import math
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial

import numpy as np

from runtime_host.executor.lowering import compile_graph
from runtime_host.models import ARCHITECTURES
from runtime_host.models.checkpoint import Checkpoint
from runtime_host.models.decoder import products
from runtime_host.spec import PAGE_TOKENS, Batch, Extent, KVSpace, Linear, Segment, Weight, available_threads, encode
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.picking import pick_early

VOCABULARY, CHUNK, PROMPT, STEPS, ROUNDS = 4096, 256, 512, 24, 5
FIELDS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
MODELS = {
    "Qwen3-0.6B": (("qwen3", 12, 1024, 3072, 16, 8), {}),
    "SmolLM3-3B": (("smollm3", 4, 2048, 11008, 16, 4), {}),
    "Qwen3.5-0.8B": (("qwen3_5", 12, 1024, 3584, 8, 2), {"linear_num_value_heads": 16}),
    "Gemma-3-1B": (("gemma3", 12, 1152, 6912, 4, 1), {"sliding_window": 512}),
    "Gemma-4-E2B": (
        ("gemma4", 10, 1536, 6144, 8, 1),
        {
            "layer_types": (4 * ["sliding_attention"] + ["full_attention"]) * 2,
            "num_kv_shared_layers": 5,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": VOCABULARY,
        },
    ),
    "Qwen3-30B-A3B": (("qwen3_moe", 3, 2048, 6144, 32, 4), {"head_dim": 128, "norm_topk_prob": True}),
}


@cache
def stock(columns, format):
    """Rows to draw matrices from, since making each anew would take longer than all the timing."""
    return encode(np.random.default_rng(0).standard_normal((1024, columns), np.float32) / columns**0.5, format)


class RandomCheckpoint(Checkpoint):
    """It has whatever tensor is asked of it."""

    def __init__(self, fields, format):
        super().__init__(fields, {})
        self._format, self._random = format, np.random.default_rng(0)

    @property
    def format(self):
        return self._format

    def __contains__(self, name):
        return name.endswith(("model.norm.weight", "embed_tokens.weight", "_proj"))

    def weight(self, name, *shape):
        if len(shape) == 1 or "conv1d" in name:
            return Weight.of(name, self._random.uniform(0.2, 0.6, shape))
        rows, source = self._random.integers(1024, size=shape[:-1]), stock(shape[-1], self._format)
        return Weight(name, shape, self._format, lambda: source[rows])

    def product(self, x, name, width):
        return Linear(x, self.weight(name, width, x.width))


def describe(name, format):
    (model_type, *sizes), rest = MODELS[name]
    fields = dict(zip(FIELDS, sizes, strict=True)) | rest | {"vocab_size": VOCABULARY, "tie_word_embeddings": True}
    return ARCHITECTURES[model_type](RandomCheckpoint(fields, format), 4096)


def batches(model, random):
    """A prompt's chunks, then the steps of its reply."""
    pages = range(math.ceil((PROMPT + STEPS) / PAGE_TOKENS))
    prompt = [(start, CHUNK) for start in range(0, PROMPT, CHUNK)]
    for start, rows in prompt + [(PROMPT + step, 1) for step in range(STEPS)]:
        extents = {
            space.name: Extent(pages if isinstance(space, KVSpace) else [0] * (rows + 1), start + rows)
            for space in model.spaces
        }
        tokens = random.integers(VOCABULARY, size=rows).tolist()
        yield Batch([Segment(start, rows, extents)], tokens, [rows - 1] if start + rows >= PROMPT else [])


def bandwidth(parts):
    """In bytes a second, with a thread reading each part."""
    with ThreadPoolExecutor(len(parts)) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=3))
    return sum(part.nbytes for part in parts) / seconds


def measure(model, device, parts):
    """For each round: seconds for the prompt, seconds for a step, and the bandwidth just afterwards."""
    program, random = compile_graph(model.decoder, device, CHUNK, 1), np.random.default_rng(0)
    for space in model.spaces:
        device.allocate(space, math.ceil((PROMPT + STEPS) / PAGE_TOKENS) if isinstance(space, KVSpace) else 1)
    for _ in range(1 + ROUNDS):
        seconds = [timeit.timeit(partial(program, batch), number=1) for batch in batches(model, random)]
        yield sum(seconds[:-STEPS]), np.median(seconds[-STEPS:]), bandwidth(parts)


def main(format, *names):
    parts = np.array_split(np.ones(1 << 26, np.int64), available_threads())
    for name in names or MODELS:
        model = describe(name, format)
        with closing(CpuDevice()) as device:
            prompts, steps, bandwidths = np.array([*measure(model, device, parts)][1:]).T
        used = list(products(pick_early(model.decoder)))
        read = sum(weight.size * share for _, weight, share in used)
        sums = sum(math.prod(weight.shape) * share * (1 if op.picked else PROMPT) for op, weight, share in used)
        prompt, step, bound = np.median([prompts, steps, steps * bandwidths / read], axis=1)
        print(
            f"{name:<15}prefill {prompt * 1e3:4.0f} ms, {sums / prompt / 5e8:4.0f} GFLOP/s  "
            f"decode {step * 1e3:5.1f} ms, {bound:.2f} times the bound at {np.median(bandwidths) / 1e9:.0f} GB/s"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
