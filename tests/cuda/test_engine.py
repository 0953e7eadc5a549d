"""Whole models: every architecture, graphs, overlap, and the limits of memory."""

import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from runtime_host.executor import open_engine
from runtime_host.executor.lowering import compile_graph
from runtime_host.models import load_model
from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, Generation, Graph, Input, Linear, LoadError, Options, Sampling, Weight
from runtime_host_cuda import CudaBackend
from runtime_host_cuda.device import RESERVE, CudaDevice
from support.adapters import peft_logits, save_adapter
from support.engines import Driver
from support.interpreter import INTERPRETING, Interpreted, cuda_device
from support.running import Sequences, evaluate, random_tokens
from support.tiny_models import FAMILIES, TOWERS, oracle_logits, save_tiny_model

interpreted = pytest.mark.skipif(not INTERPRETING, reason="it counts what the stand-in for a GPU is asked to do")
JOBS = [Job(n, random_tokens(29 + n, n), Generation(6 - n, sampling_seed=n, alternatives=1)) for n in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 160, "num_key_value_heads": 1}
    return save_tiny_model(tmp_path_factory.mktemp("model"), dtype="bfloat16", **sizes)


def engine_on(gpu, folder, **settings):
    options = Options(**settings)
    return closing(
        Driver(open_engine(CudaDevice(gpu, options) if gpu else cuda_device(options), Artifact(folder), options))
    )


@pytest.mark.parametrize("family", ["qwen2", *FAMILIES])
def test_every_architecture_matches_transformers(device, tmp_path, family):
    model, tokens = load_model(save_tiny_model(tmp_path, family + "_text" * (family in TOWERS))), random_tokens(7)
    logits = Sequences(device, model.spaces, longest=7).run(compile_graph(model.decoder, device, 7, 7), [tokens])[0]
    np.testing.assert_allclose(logits, oracle_logits(tmp_path, tokens), atol=3e-4)


def test_graphs_and_overlap_change_no_bits(folder):
    """The replies cross into a new page, and one ends early, so that a graph is replayed for other batches."""
    gpus, replies = [Interpreted() if INTERPRETING else None for _ in range(2)], []
    for gpu, wanted in zip(gpus, (False, None), strict=True):
        with engine_on(gpu, folder, cuda_graph=wanted, overlap_schedule=wanted) as engine:
            replies.append(engine.schedule(JOBS, steps=8))
    assert replies[0] == replies[1] and [len(emit.tokens) for emit in replies[0].values()] == [6, 5]
    assert not INTERPRETING or [gpu.replays for gpu in gpus] == [0, 3]


def test_a_feed_that_outgrows_its_memory_spoils_no_graph(folder):
    biased = Generation(4, Sampling(tuple((token, 0.0) for token in range(131))))
    with engine_on(None, folder) as engine:
        before = engine.schedule(JOBS[1:])
        engine.schedule([Job(n, [1], replace(biased, max_tokens=1)) for n in range(64)])
        assert engine.schedule(JOBS[1:]) == before


def test_an_adapter_shares_the_weights_and_leaves_other_lanes_alone(folder, tmp_path):
    with engine_on(None, folder) as engine:
        plain, held = engine.schedule(JOBS[1:]), dict(engine.engine._device._shop.matrices)
        (adapter,) = engine.lora_load([save_adapter(tmp_path, folder)])
        generation = Generation(1, Sampling(temperature=0), alternatives=0, adapter=adapter.handle, namespace="a")
        mixed = engine.schedule([Job(0, JOBS[0].prompt, generation), JOBS[1]._replace(id=1)])
        assert held.items() <= dict(engine.engine._device._shop.matrices).items()
    expected = peft_logits(folder, tmp_path, JOBS[0].prompt)[-1].log_softmax(0)
    assert mixed[1] == plain[1] and mixed[0].tokens[0].logprob == pytest.approx(float(expected.max()), abs=0.05)


def test_an_adapter_takes_only_its_own_memory_and_gives_it_back(folder, tmp_path, monkeypatch):
    made, tensor = [], torch.tensor
    adapter = save_adapter(tmp_path, folder)
    with engine_on(None, folder) as engine:
        matrices = dict(engine.engine._device._shop.matrices)
        monkeypatch.setattr(torch, "tensor", lambda *a, **k: made.append(weakref.ref(x := tensor(*a, **k))) or x)
        (loaded,) = engine.lora_load([adapter])
        engine.schedule([Job(0, [1], Generation(3, adapter=loaded.handle))])
        assert dict(engine.engine._device._shop.matrices) == matrices and any(each() is not None for each in made)
        engine.lora_unload(loaded.handle)
        assert all(each() is None for each in made)


def test_other_quantised_formats_are_expanded_to_bfloat16(device):
    rng = np.random.default_rng(0)
    weight = Weight.random("w", (5, 256), "q6_k", rng)
    columns = evaluate(device, lambda x: Linear(x, weight), np.eye(256)[:16])
    np.testing.assert_array_equal(columns.T, weight.converted("bf16").floats()[:, :16])


@interpreted
def test_a_layer_takes_eight_launches(tmp_path):
    counts = []
    for layers in (2, 3):
        model = save_tiny_model(tmp_path / str(layers), "qwen3", num_hidden_layers=layers, intermediate_size=160)
        with engine_on(gpu := Interpreted(), model) as engine:
            engine.schedule([Job(0, [1], Generation(1))])
        counts.append(gpu.launches)
    assert counts[1] - counts[0] == 8


@interpreted
def test_the_pool_fills_the_share_of_memory_that_is_asked_for(folder):
    with engine_on(gpu := Interpreted(), folder, mem_fraction_static=0.002) as engine:
        assert gpu.held == pytest.approx(0.002 * gpu.memory, abs=engine.describe().page_bytes)


@interpreted
@pytest.mark.parametrize(
    ("memory", "settings", "reason"),
    [
        (1 << 16, {}, "no room for the model. Try --quantize"),
        (2 << 30, {"mem_fraction_static": 1e-4}, "and mem_fraction_static is 0.0001"),
        (RESERVE + (8 << 20), {"kv_tokens": 1 << 20}, "Lower --context or --kv-tokens"),
    ],
)
def test_too_little_memory_is_a_clear_refusal(folder, memory, settings, reason):
    gpu = Interpreted()
    gpu.memory = memory
    with pytest.raises(LoadError, match=reason):
        engine_on(gpu, folder, **settings)


def test_a_coded_kv_format_is_refused(tmp_path):
    with pytest.raises(LoadError, match="f32, f16, bf16 or q8_0, not qjl"):
        engine_on(None, save_tiny_model(tmp_path, head_dim=128), kv_cache="qjl")


@pytest.mark.gpu
@pytest.mark.skipif(INTERPRETING, reason=f"it needs a GPU. {CudaBackend().probe()}")
def test_a_gpu_that_is_full_refuses_and_goes_on():
    device, weight = CudaBackend().targets(Options())[0].open(), Weight.of("w", np.eye(64))
    with pytest.raises(LoadError, match="no room for the model"):
        compile_graph(Graph({"out": Linear(Input("x", 64), weight)}), device, 1 << 33, 1)
    np.testing.assert_array_equal(evaluate(device, lambda x: Linear(x, weight), np.eye(64)), np.eye(64))
