"""Each family's published layout and chat template, through the whole path, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import runtime_host
from support.formats import CONTROL, TAG, template_source
from support.text_models import TEMPLATE, save_text_model, user
from support.tiny_models import GEMMA_EXPERTS, SHARED_KEYS, oracle_logits, save_tiny_model

CHATS = {
    "qwen3_5": ("qwen3.5", {}),
    "qwen3_5_moe": ("qwen3.5", {}),
    "qwen3_moe": ("qwen3", {}),
    "smollm3": ("smollm3", {}),
    "gemma3": (None, {}),
    "gemma4": ("gemma4", SHARED_KEYS | GEMMA_EXPERTS),
}
MESSAGES = [*user("The cat and the hat. " * 5), {"role": "assistant", "content": "Salt."}, *user("And then?")]


@pytest.mark.parametrize("model_type", CHATS)
def test_a_reply_has_the_tokens_and_logprobs_of_transformers(tmp_path, model_type):
    template, config = CHATS[model_type]
    source = template_source(template) if template else TEMPLATE
    save_text_model(tmp_path, template=source, special=set(CONTROL.findall(source)), added=set(TAG.findall(source)))
    save_tiny_model(tmp_path, model_type, vocab_size=352, max_position_embeddings=4096, **config)
    prompt = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    with runtime_host.load(tmp_path, backend="cpu_amx", draft="lookup") as model:
        reply = model.chat(MESSAGES, max_tokens=40, temperature=0, logprobs=0, ignore_eos=True)
    drawn = reply.choices[0].logprobs
    tokens = [each.token for each in drawn]
    assert (reply.usage.prompt_tokens, len(tokens)) == (len(prompt), 40)
    expected = torch.tensor(oracle_logits(tmp_path, prompt + tokens[:-1])[-40:]).log_softmax(1).numpy()
    assert tokens == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose([each.logprob for each in drawn], expected.max(axis=1), atol=1e-3)
