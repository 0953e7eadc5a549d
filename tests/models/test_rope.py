"""Every rope type, in both spellings of config.json, at short and long positions."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from runtime_host.executor.lowering import compile_graph
from runtime_host.models import load_model
from runtime_host.spec import Angles, Batch
from support.running import Sequences, random_tokens
from support.tiny_models import edit_config, oracle_logits, save_tiny_model

CONTEXT, THETA, WINDOW = 8192, 500_000, 4
ORIGINAL = {"original_max_position_embeddings": 1024}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 16.0} | ORIGINAL,
    "proportional": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
    "yarn": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL,
    "yarn, tuned": {"rope_type": "yarn", "factor": 8.0, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
    | ORIGINAL,
    "yarn, mscale": {"rope_type": "yarn", "factor": 8.0, "mscale": 1.5, "mscale_all_dim": 0.5} | ORIGINAL,
    "yarn, attention factor": {"rope_type": "yarn", "factor": 1.0, "attention_factor": 1.3},
}
every_scaling = pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)


def spell(folder, spelling, scaling):
    if spelling == "rope_parameters":
        edit_config(folder, rope_parameters=scaling | {"rope_theta": THETA})
    else:
        older = {spelling if key == "rope_type" else key: value for key, value in scaling.items()}
        edit_config(folder, "rope_parameters", rope_theta=THETA, rope_scaling=older if len(older) > 1 else None)


@every_scaling
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
def test_table_matches_transformers(tmp_path, spelling, scaling):
    spell(save_tiny_model(tmp_path, head_dim=80, max_position_embeddings=CONTEXT), spelling, scaling)
    ops = load_model(tmp_path, None).decoder.ops
    (table,) = (op.lower().table.read() for op in ops if isinstance(op, Angles))
    cos, sin = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))(torch.zeros(1), torch.arange(CONTEXT)[None])
    expected = np.hstack([cos[0, :, :40], sin[0, :, :40]])
    assert (table.dtype, table.shape) == (np.float32, (CONTEXT, 80))
    # A frequency may differ in its last bit, and an angle's error grows with the position.
    assert (np.abs(table - expected) <= 5e-7 + 2e-7 * np.arange(CONTEXT)[:, None]).all()


@every_scaling
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type"])
def test_logits_match_at_short_and_long_positions(device, tmp_path, spelling, scaling):
    save_tiny_model(tmp_path, "mistral", num_hidden_layers=1, sliding_window=WINDOW, max_position_embeddings=CONTEXT)
    spell(tmp_path, spelling, scaling)
    model, tokens = load_model(tmp_path, None), random_tokens(40)
    program, state = compile_graph(model.decoder, device, 40, 40), Sequences(device, model.spaces, longest=CONTEXT)
    # Past the first window, no row looks at the positions that were never run.
    picks = range(WINDOW, 40)
    for position in (0, CONTEXT - 40):
        logits = program(Batch([state.segment(0, position, 40)], tokens, picks)).outputs["logits"]
        np.testing.assert_allclose(logits, oracle_logits(tmp_path, tokens, position)[picks], atol=1e-3)


def test_yarn_extends_the_context(tmp_path):
    edit_config(save_tiny_model(tmp_path), rope_scaling={"type": "yarn", "factor": 4.0})
    assert load_model(tmp_path, None).context == 4 * 512
