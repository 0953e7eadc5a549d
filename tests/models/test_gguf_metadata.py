"""The keys of a GGUF header have the effect that they have in llama.cpp, or are refused by name."""

import math

import numpy as np
import pytest

from runtime_host.models import load_model
from runtime_host.spec import Angles, LoadError
from runtime_host.verify.reference import ReferenceDevice
from support.gguf_files import converted, write
from support.running import model_logits, random_tokens
from support.tiny_models import oracle_logits, save_tiny_model

TOKENS = random_tokens(40)
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6, "original_max_position_embeddings": 128}
GROWTH = 1 + 0.1 * math.log(4)
GEMMA = {"query_pre_attn_scalar": 16}


def gguf_with(folder, changed, **extra):
    keys, tensors = converted(folder)
    keys |= {f"{keys['general.architecture']}.{key}": value for key, value in changed.items()}
    return write(folder / "model.gguf", keys, tensors | extra)


def assert_same(file, folder):
    ours = model_logits(ReferenceDevice(), load_model(file), TOKENS)
    np.testing.assert_allclose(ours, oracle_logits(folder, TOKENS), atol=3e-4)


def amplitudes(path):
    return [op.amplitude for op in load_model(path).decoder.ops if isinstance(op, Angles)]


def test_yarn_attn_factor_leaves_the_amplitude_as_the_source_has_it(tmp_path):
    save_tiny_model(tmp_path, "qwen3", rope_parameters=YARN | {"attn_factor": 1 / GROWTH})
    file = gguf_with(tmp_path, {"rope.scaling.yarn_attn_factor": 1 / GROWTH})
    assert amplitudes(file) == amplitudes(tmp_path) == [pytest.approx(1.139, abs=1e-3)]
    assert_same(file, tmp_path)


def test_attn_factor_multiplies_the_amplitude_of_any_rope(tmp_path):
    yarn = save_tiny_model(tmp_path / "yarn", "qwen3", rope_parameters=YARN | {"attention_factor": 0.5 * GROWTH})
    assert_same(gguf_with(yarn, {"rope.scaling.attn_factor": 0.5}), yarn)
    gemma = save_tiny_model(tmp_path / "gemma", "gemma3_text", **GEMMA)
    keys = {"rope.scaling.attn_factor": 0.5, "attention.sliding_window_pattern": 2}
    assert amplitudes(gguf_with(gemma, keys)) == [0.5, 0.5]


@pytest.mark.parametrize(
    "keys",
    [
        {"rope.scaling.type": "linear"},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 0.0},
        {"rope.scaling.type": "none", "rope.scaling.factor": 4.0},
        {"attention.head_count": [4, 4], "expert_group_count": 1},
    ],
)
def test_other_spellings_of_a_plain_model(tmp_path, keys):
    assert_same(gguf_with(save_tiny_model(tmp_path), keys), tmp_path)


def test_an_original_context_of_zero_means_the_trained_one(tmp_path):
    save_tiny_model(tmp_path, "qwen3", rope_parameters=YARN | {"original_max_position_embeddings": 512})
    assert_same(gguf_with(tmp_path, {"rope.scaling.original_context_length": 0}), tmp_path)


def test_a_linear_factor_and_divisors_both_apply(tmp_path):
    save_tiny_model(tmp_path, rope_parameters={"rope_type": "linear", "factor": 6.0, "rope_theta": 1e4})
    divisors = {"rope_freqs.weight": np.full(8, 3, np.float32)}
    assert_same(gguf_with(tmp_path, {"rope.scaling.factor": 2.0}, **divisors), tmp_path)


@pytest.mark.parametrize("pattern", [2, [True, False], [1, 0]])
def test_a_window_pattern_is_a_period_or_a_flag_for_each_layer(tmp_path, pattern):
    save_tiny_model(tmp_path, "gemma3_text", **GEMMA)
    assert_same(gguf_with(tmp_path, {"attention.sliding_window_pattern": pattern}), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [("qwen3_moe", "expert_group_count", 2), ("gemma4_text", "rope.dimension_count_swa", 8)],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, model_type, key, value):
    with pytest.raises(LoadError, match=key):
        load_model(gguf_with(save_tiny_model(tmp_path, model_type), {key: value}))
