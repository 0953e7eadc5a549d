"""The Device against transformers and the reference, in the batches that an Engine makes."""

import gc
import shutil

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file

from runtime_host.executor import open_engine
from runtime_host.executor.lowering import compile_graph, with_spaces
from runtime_host.models import load_model
from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, Batch, Draw, Generation, KVSpace, LoadError, Options, Sampling, Strategy
from runtime_host.verify.reference import ReferenceDevice
from runtime_host_metal_mlx.device import MlxDevice
from support.adapters import peft_logits, save_adapter
from support.engines import Driver
from support.pairs import adapting, assert_adapted
from support.running import MOST_ROWS, Sequences, model_logits, random_tokens
from support.tiny_models import oracle_logits, save_tiny_model


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe", "gemma4"])
def test_sequences_of_unlike_lengths_match_transformers_in_one_batch(device, tmp_path, model_type):
    model = load_model(save_tiny_model(tmp_path, model_type))
    sequences = [random_tokens(count, count) for count in (150, 3, 45, 41)]
    program = compile_graph(model.decoder, device, MOST_ROWS, MOST_ROWS)
    for tokens, ours in zip(sequences, Sequences(device, model.spaces, 4).run(program, sequences, 20), strict=True):
        np.testing.assert_allclose(ours, oracle_logits(tmp_path, tokens), atol=2e-3)


@pytest.mark.skipif(not mx.metal.is_available() and not shutil.which("g++"), reason="MLX fuses ops with g++")
def test_the_way_that_a_gpu_runs_gives_the_same_logits(tmp_path):
    model, tokens = load_model(save_tiny_model(tmp_path, dtype="float16")), random_tokens(40)
    np.testing.assert_allclose(
        model_logits(MlxDevice(fused=True), model, tokens), oracle_logits(tmp_path, tokens), atol=0.05
    )


def test_keys_and_values_in_q8_0_are_rounded_as_the_reference_rounds_them(device, tmp_path):
    plain = load_model(save_tiny_model(tmp_path, head_dim=32, num_hidden_layers=1))
    model, tokens = with_spaces(plain, format="q8_0"), random_tokens(40)
    ours, rounded = model_logits(device, model, tokens), model_logits(ReferenceDevice(), model, tokens)
    assert abs(ours - rounded).mean() < abs(model_logits(device, plain, tokens) - rounded).mean() / 20


def test_each_row_gets_its_own_pair_or_keeps_its_product(device):
    assert_adapted(adapting(device)())


def test_an_adapter_matches_peft_takes_only_its_own_memory_and_gives_it_back(tmp_path):
    base, tokens = save_tiny_model(tmp_path / "base"), random_tokens(9)
    folder = save_adapter(tmp_path / "adapter", base, target_modules=["v_proj", "up_proj", "down_proj"])
    engine = Driver(open_engine(MlxDevice(), Artifact(base), Options(kv_tokens=1024)))

    def held():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory()

    engine.schedule([Job(0, tokens, Generation(1))])
    before, slack = held(), (base / "model.safetensors").stat().st_size / 20
    size = sum(tensor.nbytes for tensor in load_file(folder / "adapter_model.safetensors").values())
    (adapter,) = engine.lora_load([folder])
    assert size <= held() - before < size + slack

    generation = Generation(1, Sampling(temperature=0), alternatives=0, adapter=adapter.handle, namespace="a")
    (drawn,) = engine.schedule([Job(0, tokens, generation)])[0].tokens
    assert drawn.logprob == pytest.approx(float(peft_logits(base, folder, tokens)[-1].log_softmax(0).max()), abs=2e-3)
    loaded = held()
    engine.lora_unload(adapter.handle)
    assert loaded - held() >= size
    engine.close()


def test_a_coded_kv_format_is_refused(device):
    with pytest.raises(LoadError, match="not in qjl"):
        device.page_bytes(KVSpace("kv", 1, 1, 128, "qjl"))


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gemma3_text"])
def test_batches_drafts_and_cached_prefixes_give_the_reference_s_replies(tmp_path, model_type):
    """Drafts that are turned down roll recurrent state back, and the second round starts from copied pages."""
    folder, start = save_tiny_model(tmp_path, model_type), random_tokens(10) * 7
    ways = Sampling(temperature=0), Sampling(top_k=20, top_p=0.9), Sampling(repetition_penalty=0.5, temperature=0.3)
    jobs = [Job(n, [*start, n, *start[:n]], Generation(30, way, n)) for n, way in enumerate(ways)]
    expected = Driver(open_engine(ReferenceDevice(), Artifact(folder), Options(kv_tokens=1024))).schedule(jobs)

    engine = Driver(open_engine(MlxDevice(), Artifact(folder), Options(kv_tokens=1024)))
    slot = engine.strategy_register(Strategy("prompt_lookup")).slot
    for _ in range(2):
        assert engine.schedule(jobs, slot, steps=4) == expected
    engine.close()


def test_steps_that_overlap_draw_the_same_tokens_and_update_the_pool_in_place(device, tmp_path):
    model, pages = load_model(save_tiny_model(tmp_path)), 400
    program, sequences = compile_graph(model.sampler, device, 1, 1), Sequences(device, model.spaces, longest=32 * pages)

    def batch(position, token):
        draw = Draw(Sampling(), position, np.zeros(0, np.int32), 0)
        return Batch([sequences.segment(0, position, 1)], [token], [0], [draw])

    tokens = [5]
    for position in range(20):
        tokens.append(program(batch(position, tokens[-1])).drawn[0].token)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    started = [program.start(batch(position, ~0 if position else 5)) for position in range(20)]

    assert [finish().drawn[0].token for finish in started] == tokens[1:]
    one_array = pages * device.page_bytes(model.spaces[0]) // 4
    assert mx.get_peak_memory() - before < one_array // 4
