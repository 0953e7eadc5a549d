"""The real model on cpu_amx, against transformers in float32."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from runtime_host.executor.lowering import compile_graph, with_spaces
from runtime_host.models import load_model
from runtime_host.routing import resolve
from runtime_host_cpu_amx.device import CpuDevice
from support.running import Sequences
from support.servers import SHARED_DATA

WINDOW = 512
WIKITEXT = SHARED_DATA / "wikitext2-test-part.txt"
PASSAGE = (
    "A lighthouse is a tower with a lamp at its top, built to warn ships of rocks and to mark the way into a harbour. "
    "The earliest ones burned wood or coal in the open air, and their light was weak and easily confused with other "
    "fires on the shore. Oil lamps and polished reflectors made it steadier, and large glass lenses later gathered it "
    "into a beam that could be seen from many miles away. Each station was given its own pattern of flashes, so that a "
    "sailor with a chart and a watch could tell one from another. The keeper trimmed the wicks, cleaned the glass, "
    "wound the clockwork that turned the lens, and wrote the weather in a log. Electricity made most of this work "
    "unnecessary, and today nearly all lighthouses run without anyone living in them."
)


@pytest.fixture(scope="module", params=["wikitext", "passage"])
def oracle(request):
    """The model's folder, some windows of text, and for each its float32 odds and their mean entropy."""
    if request.param == "wikitext" and not WIKITEXT.exists():
        pytest.skip(f"{WIKITEXT.name} is not beside the repository")
    folder = resolve("HuggingFaceTB/SmolLM2-135M-Instruct").path
    encode = partial(AutoTokenizer.from_pretrained(folder).encode, add_special_tokens=False)
    if request.param == "wikitext":
        windows = np.reshape(encode(WIKITEXT.read_text("utf-8")[:40_000])[: 8 * WINDOW], (8, WINDOW))
    else:
        windows = np.array([encode(PASSAGE)])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logprobs = (model(torch.tensor(window)[None]).logits[0].log_softmax(-1) for window in windows)
        return folder, windows, [(odds := each.exp(), cross_entropy(odds, each)) for each in logprobs]


def cross_entropy(odds, logprobs):
    return -torch.einsum("tv,tv->t", odds, logprobs).double().mean()


@pytest.mark.parametrize(
    ("quantize", "kv_cache", "limit"),
    [
        ("q8_0", "bf16", 0.005),
        ("q4_0", "bf16", 0.25),
        *((None, format, 0.00085) for format in ("f32", "f16", "bf16")),
        (None, "q8_0", 0.005),
        (None, "turboquant_q4", 0.065),
        (None, "polarquant", 0.065),
        (None, "turbo3_tcq", 0.16),
        (None, "turboquant_q3", 0.24),
        (None, "qjl", 1.35),
    ],
)
def test_mean_kl_divergence(oracle, quantize, kv_cache, limit):
    folder, windows, expected = oracle
    model, divergences = with_spaces(load_model(folder, WINDOW), format=kv_cache), []
    with closing(CpuDevice()) as device:
        program = compile_graph(model.decoder, device, 256, 256, quantize)
        sequences = Sequences(device, model.spaces, longest=WINDOW)
        for window, (odds, entropy) in zip(windows, expected, strict=True):
            ours = torch.from_numpy(sequences.run(program, [window])[0]).log_softmax(-1)
            divergences.append(cross_entropy(odds, ours) - entropy)
    print(f"weights {quantize or 'bf16'}, KV {kv_cache}: mean KL {np.mean(divergences):.6f}")
    assert np.mean(divergences) <= limit
