import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from runtime_host.spec import StateError
from support.engines import cpu_engine
from support.running import random_tokens
from support.tiny_models import save_tiny_model

TOKENS = random_tokens(300)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "gemma4_text"])
def test_stages_give_the_hidden_states_of_transformers_and_join_exactly(tmp_path, architecture):
    engine = cpu_engine(save_tiny_model(tmp_path, architecture))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([TOKENS]), output_hidden_states=True)

    hidden = engine.forward_stage(TOKENS, 0, 1, None)
    np.testing.assert_allclose(hidden, expected.hidden_states[1][0], atol=2e-3)
    assert engine.forward_stage(TOKENS, 1, None, hidden) == expected.logits[0, -1].argmax()
    assert np.array_equal(engine.forward_stage(TOKENS, 1, 1, hidden), hidden)
    assert len({engine.forward_stage(TOKENS, 1, None, np.roll(hidden, by, 0)) for by in range(5)}) > 1
    assert engine.memory()[:2] == (0, 0)
    engine.close()


@pytest.mark.parametrize(
    ("arguments", "need"),
    [
        (([], 0, 1, None), "1 to 512 tokens"),
        (([131], 0, 1, None), "ids below 131"),
        (([1], 0, 2, None), "layers 0 to 1"),
        (([1], 1, None, None), r"shape \(1, 64\)"),
        (([1], 0, None, np.zeros((1, 64))), "no hidden states"),
    ],
)
def test_a_bad_stage_is_refused(tmp_path, arguments, need):
    engine = cpu_engine(save_tiny_model(tmp_path))
    with pytest.raises(StateError, match=need):
        engine.forward_stage(*arguments)
    engine.close()


def test_a_stage_cannot_part_layers_that_share_keys(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    folder = save_tiny_model(tmp_path, "gemma4_text", num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    engine = cpu_engine(folder)
    with pytest.raises(StateError, match="cannot start at layer 2"):
        engine.forward_stage([1], 2, None, engine.forward_stage([1], 0, 2, None))
    engine.close()
