"""`suppress_tokens` in generation_config.json, with transformers as the oracle."""

import json

import torch
from transformers import AutoModelForCausalLM

import runtime_host
from support.chat_models import chat_model
from support.text_models import END

PROMPT = [0, 40, 41]


def test_suppressed_tokens_are_never_written_unless_a_request_gives_them_a_bias(tmp_path):
    oracle = AutoModelForCausalLM.from_pretrained(chat_model(tmp_path, "llama", dtype="float32"))

    def greedy(**settings):
        return oracle.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=4, **settings)[0, 3:].tolist()

    usual = greedy()
    expected = greedy(suppress_tokens=usual)
    config = {"eos_token_id": END, "suppress_tokens": [*usual, 99_999]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    with runtime_host.load(str(tmp_path), backend="reference", threads=1) as model:

        def written(**settings):
            reply = model.complete(PROMPT, temperature=0, max_tokens=4, logprobs=0, **settings)
            return [each.token for each in reply.choices[0].logprobs]

        assert written() == written(logit_bias={351: -1.0}) == expected != usual
        assert written(logit_bias=dict.fromkeys(usual, 0.0)) == usual
