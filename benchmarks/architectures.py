"""How near each architecture comes to the processor's limits: a few layers at a published model's shapes, on cpu_amx.

python benchmarks/architectures.py FORMAT [MODEL...]

The weights are random and the vocabulary is small, so nothing is downloaded and the layers take all the time. Decode
is given as the rate at which it reads weights, and prefill as the rate of its products with them.
"""

import math
import statistics
import sys
import time
from functools import cache

import numpy as np

from runtime_host.executor.lowering import compile_graph
from runtime_host.models import ARCHITECTURES
from runtime_host.models.checkpoint import Checkpoint
from runtime_host.models.decoder import products
from runtime_host.spec import PAGE_TOKENS, Batch, Extent, KVSpace, Linear, Segment, Weight, encode
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.picking import pick_early

VOCABULARY, CHUNK, PROMPT, STEPS, ROUNDS = 4096, 256, 512, 32, 3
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


def measure(model, device):
    """Seconds for the prompt, and for a step."""
    program, random = compile_graph(model.decoder, device, CHUNK, 1), np.random.default_rng(0)
    for space in model.spaces:
        device.allocate(space, math.ceil((PROMPT + STEPS) / PAGE_TOKENS) if isinstance(space, KVSpace) else 1)
    prompts, steps = [], []
    for _ in range(1 + ROUNDS):
        seconds = []
        for batch in batches(model, random):
            began = time.perf_counter()
            program(batch)
            seconds.append(time.perf_counter() - began)
        prompts.append(sum(seconds[:-STEPS]))
        steps += seconds[-STEPS:]
    return statistics.median(prompts[1:]), statistics.median(steps[STEPS:])


def main(format, *names):
    for name in names or MODELS:
        model, device = describe(name, format), CpuDevice()
        prompt, step = measure(model, device)
        device.close()
        used = list(products(pick_early(model.decoder)))
        read = sum(weight.size * share for _, weight, share in used)
        sums = sum(math.prod(weight.shape) * share * (1 if op.picked else PROMPT) for op, weight, share in used)
        print(
            f"{name:<15}{len(model.hidden) - 1:>3} layers  decode {step * 1e3:6.2f} ms, {read / step / 1e9:5.1f} GB/s  "
            f"prefill {prompt * 1e3:6.0f} ms, {2 * sums / prompt / 1e9:5.0f} GFLOP/s"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
