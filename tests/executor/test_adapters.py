"""Adapters, steering and probes in the Engine."""

import gc
import json
import shutil
import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from runtime_host.executor import open_engine
from runtime_host.scheduler import Job
from runtime_host.spec import (
    Admit,
    Artifact,
    Generation,
    LoadError,
    Options,
    PlanRefused,
    Probe,
    Retire,
    Sampling,
    StateError,
    Steering,
    Strategy,
)
from runtime_host.verify.reference import ReferenceDevice
from support.adapters import peft_logits, save_adapter
from support.engines import Driver, cpu_engine
from support.gguf_files import converted, write
from support.running import random_tokens
from support.tiny_models import save_tiny_model

TOKENS = random_tokens(45)
ALL_LOGITS = Generation(1, probe=Probe("logits", tuple(range(131))))
CONFIGS = {
    "plain": {},
    "rslora": {"r": 16, "lora_alpha": 16, "use_rslora": True},
    "patterns": {"r": 20, "rank_pattern": {"v_proj": 4, r"1\.mlp\..*": 33}, "alpha_pattern": {"v_proj": 32}},
    "some layers": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
    "the head": {"target_modules": ["lm_head", "o_proj"]},
    "bfloat16": {"dtype": torch.bfloat16},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"), hidden_size=70, num_attention_heads=2)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), base, seed=n, **c) for n, c in enumerate(CONFIGS.values())]


@pytest.fixture
def engine(base):
    with closing(Driver(cpu_engine(base))) as driver:
        yield driver


def logits(engine, **variant):
    emit = engine.alone(Job(0, TOKENS, replace(ALL_LOGITS, namespace=repr(variant), **variant), score_prompt=True))
    return np.array([[logit for _, logit in drawn.alternatives] for drawn in emit.scores + emit.tokens])


def test_logits_match_peft(device, base, adapters):
    engine = Driver(open_engine(device, Artifact(base), Options()))
    plain = logits(engine)
    for name, folder, adapter in zip(CONFIGS, adapters, engine.lora_load(adapters), strict=True):
        expected = peft_logits(base, folder, TOKENS)
        assert abs(expected.numpy() - plain).max() > 0.3
        np.testing.assert_allclose(logits(engine, adapter=adapter.handle), expected, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "qwen3_5", "gemma4_text"])
def test_other_architectures_match_peft(tmp_path, architecture):
    base = save_tiny_model(tmp_path / "base", architecture)
    adapter = save_adapter(tmp_path / "lora", base)
    with closing(Driver(cpu_engine(base))) as engine:
        got = logits(engine, adapter=engine.lora_load([adapter])[0].handle)
    np.testing.assert_allclose(got, peft_logits(base, adapter, TOKENS), atol=5e-3)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_mixed_batch_gives_each_request_the_bits_that_it_gets_alone(tmp_path, quantize):
    base = save_tiny_model(tmp_path / "base", dtype="bfloat16")
    folders = [save_adapter(tmp_path / str(n), base, seed=n, **config) for n, config in enumerate(CONFIGS.values())]
    steerings = [Steering(((0, 5, 9.0), (1, 7, -9.0)), 3), Steering(((0, 5, 9.0),), 0, 20)]
    reply, expected = Generation(20, Sampling(temperature=0.7), 1, alternatives=2), []
    for folder, steering in [(None, None), *((each, None) for each in folders), *((None, each) for each in steerings)]:
        with closing(Driver(cpu_engine(base, 1, quantize=quantize))) as engine:  # It has nothing else loaded.
            engine.steering_register([(layer, neuron) for layer, neuron, _ in steering.deltas] if steering else [])
            adapter = folder and engine.lora_load([folder])[0].handle
            expected.append(engine.alone(Job(0, TOKENS, replace(reply, adapter=adapter, steering=steering)), 7).tokens)
    assert len(set(map(tuple, expected))) == len(expected)

    with closing(Driver(cpu_engine(base, 3, quantize=quantize))) as engine:
        variants = [{}, *({"adapter": each.handle} for each in engine.lora_load(folders))]
        variants += [{"steering": each} for each in steerings]
        engine.steering_register([(0, 5), (1, 7), (1, 9)])
        jobs = [Job(n, TOKENS, replace(reply, namespace=repr(each), **each)) for n, each in enumerate(variants * 2)]
        probe = Job(99, TOKENS, replace(ALL_LOGITS, namespace="probe", adapter=1))
        emits = engine.schedule([*jobs, probe], engine.strategy_register(Strategy("self_draft")).slot)
    assert [emits[job.id].tokens for job in jobs] == expected * 2


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, r"norm\.weight"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "lora_embedding_A"),
        ({"lora_bias": True}, r"lora_B\.bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
    ],
)
def test_what_cannot_be_applied_fails_the_load_by_name(engine, base, adapters, tmp_path, config, named):
    with pytest.raises(LoadError, match=named):
        engine.lora_load([adapters[0], save_adapter(tmp_path, base, **config)])
    with pytest.raises(PlanRefused, match="an adapter that is loaded"):
        engine.run(admits=[Admit(0, TOKENS, Generation(1, adapter=1))])


def test_an_adapter_for_another_model_or_with_another_rank_is_refused(engine, base, tmp_path):
    with pytest.raises(LoadError, match="has shape"):
        engine.lora_load([save_adapter(tmp_path / "lora", save_tiny_model(tmp_path / "other"))])
    file = save_adapter(tmp_path / "own", base) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"r": 8}), "utf-8-sig")
    with pytest.raises(LoadError, match=r"has shape \(4, \d+\)"):
        engine.lora_load([file.parent])


@pytest.mark.parametrize(
    "config", ["[" * 10**5, json.dumps({"peft_type": "LORA", "r": 10**400})], ids=["nested", "an endless rank"]
)
def test_no_config_raises_anything_but_a_load_error(engine, adapters, tmp_path, config):
    shutil.copytree(adapters[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text(config)
    with pytest.raises(LoadError, match="cannot be used"):
        engine.lora_load([tmp_path])


def test_unloading_frees_an_adapter_at_once(engine, adapters, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    (adapter,) = engine.lora_load(adapters[:1])
    varied = engine.engine._programs._varied
    held = [weakref.ref(each) for each in (varied.programs[""], *varied.loras[1].pairs["layers.0.mlp.up_proj"][:2])]
    del varied
    engine.lora_unload(adapter.handle)
    assert [each() for each in held] == [None] * 3


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_an_adapter_fits_a_gguf_file_whose_rows_are_in_another_order(tmp_path, architecture):
    base = save_tiny_model(tmp_path / "base", architecture)
    adapter, file = save_adapter(tmp_path / "lora", base), write(tmp_path / "model.gguf", *converted(base))
    with closing(Driver(open_engine(ReferenceDevice(), Artifact(file, "llama-cpp"), Options()))) as engine:
        got = logits(engine, adapter=engine.lora_load([adapter])[0].handle)
    np.testing.assert_allclose(got, peft_logits(base, adapter, TOKENS), atol=5e-3)


def test_an_adapter_outlasts_its_files_and_is_unloaded_only_when_idle(engine, base, adapters, tmp_path):
    (first,) = engine.lora_load([save_adapter(tmp_path, base)])
    expected = logits(engine, adapter=first.handle)
    second, same = engine.lora_load([save_adapter(tmp_path, base, seed=1), adapters[0]])
    assert first.digest == same.digest != second.digest

    engine.run(admits=[Admit(5, TOKENS, Generation(1, adapter=second.handle))])
    with pytest.raises(StateError, match="is running with"):
        engine.lora_unload(second.handle)
    engine.run(retires=[Retire(5)])
    engine.lora_unload(second.handle)
    assert np.array_equal(logits(engine, adapter=first.handle), expected)


@pytest.mark.parametrize(
    "generation",
    [
        Generation(1, steering=Steering(((0, 1, 1.0),))),
        Generation(2, probe=Probe("logits", (1,))),
        Generation(1, probe=Probe("logits", (131,))),
        Generation(1, probe=Probe("norms", (2,))),
    ],
)
def test_a_bad_variant_is_refused(engine, generation):
    with pytest.raises(PlanRefused):
        engine.run(admits=[Admit(0, TOKENS, generation)])
    with pytest.raises(LoadError, match="no neuron 96"):
        engine.steering_register([(0, 96)])
