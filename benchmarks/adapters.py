"""The throughput of 16 chats at once over 8 rank-16 adapters, beside that of the base model.

python benchmarks/adapters.py MODEL [q8_0]

The adapters are random. PEFT's default is the first kind.
"""

import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import runtime_host
from runtime_host.models import load_model
from runtime_host.models.lora import CONFIG, HEAD, WEIGHTS, sites
from runtime_host.routing import resolve

ADAPTERS, RANK, CHATS, ROUNDS = 8, 16, 16, 7
KINDS = {
    "q_proj and v_proj, float32": (("q_proj", "v_proj"), np.float32),
    "every linear layer, bfloat16": ("", ml_dtypes.bfloat16),
    "every linear layer, float32": ("", np.float32),
}
TOPICS = ["rivers", "sorting a list", "the moon", "baking bread", "chess", "a birthday party", "trains", "inflation"]


def save_adapter(folder, shapes, dtype, rng):
    tensors = {}
    for site, (outputs, inputs) in shapes.items():
        for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            tensors[f"base_model.model.model.{site}.lora_{half}.weight"] = rng.normal(0, 0.01, shape).astype(dtype)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


def throughput(model, names, round):
    def chat(index):
        question = f"[{round} {index}] Write a short essay about {TOPICS[index // 2]}, for a curious reader."
        settings = {"max_tokens": 128, "ignore_eos": True, "temperature": 0.7, "cache_salt": f"{names} {round}"}
        return model.chat([{"role": "user", "content": question}], model=names[index % len(names)], **settings)

    began = time.perf_counter()
    with ThreadPoolExecutor(CHATS) as pool:
        tokens = sum(reply.usage.completion_tokens for reply in pool.map(chat, range(CHATS)))
    return tokens / (time.perf_counter() - began)


if __name__ == "__main__":
    products = sites(load_model(resolve(sys.argv[1]).path).decoder)
    rng, quantize = np.random.default_rng(0), sys.argv[2] if sys.argv[2:] else None
    for kind, (ends, dtype) in KINDS.items():
        shapes = {site: op.weight.shape for site, op in products.items() if site != HEAD and site.endswith(ends)}
        with tempfile.TemporaryDirectory() as folder:
            lora = {str(n): save_adapter(Path(folder, str(n)), shapes, dtype, rng) for n in range(ADAPTERS)}
            with runtime_host.load(sys.argv[1], lora=lora, quantize=quantize) as model:
                rounds = [[throughput(model, names, round) for names in ([None], [*lora])] for round in range(ROUNDS)]
        base, adapted = map(statistics.median, zip(*rounds, strict=True))
        print(f"{kind}: base {base:.0f} tok/s, with adapters {adapted:.0f} tok/s: {adapted / base:.0%}")
