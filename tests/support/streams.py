"""Sixteen long streams that use every kind of state, for tests that disturb them."""

import json
from contextlib import closing

from .adapters import save_adapter
from .chat_models import chat_model
from .servers import command
from .text_models import TEMPLATE, user

KINDS = [
    {},
    {"temperature": 0},
    {"model": "tuned"},
    {"steering": "calm"},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"guided_regex": "([a-z]{1,5} ){900}", "ignore_eos": False},
    {"model": "tuned", "guided_regex": "([0-9]{2},){900}", "ignore_eos": False},
    {"logprobs": True, "top_logprobs": 2},
]
CHATS = [
    {"model": "base", "messages": user(f"the cat {seed}"), "seed": seed, "max_tokens": 600, "ignore_eos": True} | kind
    for seed, kind in enumerate(KINDS * 2)
]


def listen(server, body, heard):
    with closing(server.send("/v1/chat/completions", body | {"stream": True})) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                heard.append(json.loads(line[6:]))


def whole(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs = [each for choice in choices for each in (choice.get("logprobs") or {}).get("content") or []]
    return "".join(each["delta"].get("content") or "" for each in choices), logprobs, choices[-1]["finish_reason"]


def varied_model(folder):
    """The arguments of `serve` that CHATS need."""
    base, profile = chat_model(folder / "base", "llama"), folder / "profile.json"
    (base / "chat_template.jinja").write_text(TEMPLATE)
    assert command("calibrate", base, "--backend", "cpu_amx", "--steer", "0:3:2", "-o", profile).returncode == 0
    variants = "--lora", f"tuned={save_adapter(folder / 'lora', base)}", "--steering", f"calm={profile}"
    return base, "--backend", "cpu_amx", "--alias", "base", *variants
