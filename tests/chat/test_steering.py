"""Profiles made by `calibrate`, against a hook written in torch."""

import hashlib
import json
import struct

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

import runtime_host
from runtime_host.chat import RequestError
from runtime_host.documents.openpond import sealed
from runtime_host.spec import LoadError
from support.adapters import layer_norms, save_adapter, steered_logits, torch_model
from support.chat_models import chat_model
from support.control import reload
from support.running import random_tokens
from support.servers import command, serving
from support.text_models import spell, user

ENTRIES = [(0, 5, 1.5), (0, 90, -2.0), (2, 7, 0.75)]
STEER = [f"--steer={layer}:{neuron}:{dose}" for layer, neuron, dose in ENTRIES]
PROMPTS = ["Salt and pepper", "the cat and the hat, ok?"]
PROMPT = random_tokens(40)
PER_PROMPT = {
    "mode": "baseline_prompt_residual_median",
    "statistic": "midpoint_median_fp32",
    "sample": "non_padding_prompt_after_position_zero",
}
SCOPES = {
    ("prompt_and_decode", "after_position_zero"): slice(1, None),
    ("prompt_and_decode", "all_non_padding"): slice(None),
    ("prompt_only", "after_position_zero"): slice(1, 40),
    ("decode_only", "all_non_padding"): slice(40, None),
}


def calibrate(model, output, *flags):
    result = command("calibrate", model, "--backend", "cpu_amx", "--draft", "off", "-o", output, *flags)
    assert result.returncode == 0, result.stderr
    return output


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("base"), "qwen3_5_text", dtype="float32", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def profile(base, tmp_path_factory):
    prompts = tmp_path_factory.mktemp("steering") / "prompts.txt"
    prompts.write_text("\r\n\r\n".join(PROMPTS), "utf-8-sig")
    return calibrate(base, prompts.with_name("calm.json"), "--prompts", prompts, "--raw", *STEER)


def variant(profile, name, **changes):
    file = profile.with_name(f"{name}.json")
    file.write_text(json.dumps(sealed(json.loads(profile.read_text()) | changes)))
    file.with_suffix(".calibration.json").write_bytes(profile.with_suffix(".calibration.json").read_bytes())
    return file


def medians(model, *prompts):
    return [torch.cat(norms).quantile(0.5) for norms in zip(*(layer_norms(model, p) for p in prompts), strict=True)]


def errors(reply, logits):
    """Between our logprobs and the oracle's, over the prompt and the reply."""
    tokens = [each.token for each in reply]
    expected = logits(tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    return abs(np.array([each.logprob for each in reply[1:]]) - expected.numpy())


def test_both_normalisations_and_every_scope_match_the_hook(base, profile):
    oracle, files, cases = torch_model(base), {}, {}
    for fixed, ((phase, positions), rows) in ((fixed, scope) for fixed in (True, False) for scope in SCOPES.items()):
        name, scope = f"{fixed}-{phase}-{positions}", {"phase": phase, "positions": positions}
        files[name] = variant(profile, name, tokenScope=scope, **{} if fixed else {"normalization": PER_PROMPT})
        cases[name] = medians(oracle, *([0, *spell(base, each)] for each in PROMPTS) if fixed else [PROMPT]), rows
    files["zero"] = variant(profile, "zero", entries=[{"layer": 0, "neuron": 5, "dose": 0}])
    with runtime_host.load(base, steering=files) as model:

        def ask(steering, **more):
            settings = {"echo": True, "logprobs": 0, "max_tokens": 8, "seed": 1, "ignore_eos": True} | more
            return model.complete(PROMPT, steering=steering, **settings).choices[0].logprobs

        plain = ask(None)
        for name, (sizes, rows) in cases.items():
            reply = ask(name)
            assert errors(reply, lambda tokens: steered_logits(oracle, tokens, ENTRIES, sizes, rows)).max() < 5e-3  # noqa: B023
            assert errors(reply, lambda tokens: steered_logits(oracle, tokens, [], sizes, rows)).max() > 0.1  # noqa: B023
            assert [each.logprob for each in ask(name, echo=False)] == [each.logprob for each in reply[40:]], "cached"
        assert ask("zero") == plain
        with pytest.raises(RequestError, match="two tokens or more"):
            model.complete([5], steering="False-prompt_only-after_position_zero")


def test_the_weights_hash_is_that_of_torchs_state_dict(base, profile):
    digest = hashlib.sha256(b"openpond.torchStateDict.v1\0")
    for name, tensor in sorted(torch_model(base).state_dict().items()):
        header = {"dtype": str(tensor.dtype), "name": name, "shape": list(tensor.shape)}
        for part in (json.dumps(header, separators=(",", ":")).encode(), tensor.numpy().tobytes()):
            digest.update(struct.pack(">Q", len(part)) + part)
    assert json.loads(profile.read_text())["model"]["weightsHash"] == digest.hexdigest()


def test_a_request_inherits_turns_off_or_overrides_the_default(base, profile, tmp_path):
    other = variant(profile, "other", entries=[{"layer": 1, "neuron": 1, "dose": 3}])
    flags = "--steering", f"default={profile}", "--steering", f"other={other}"
    with serving(base, "--backend", "cpu_amx", *flags, "--lora", f"lora={save_adapter(tmp_path, base)}") as server:

        def ask(path="/v1/chat/completions", **fields):
            body = {"model": str(base), "messages": user("hi"), "max_tokens": 12, "temperature": 0} | fields
            status, reply = server.call(path, body)
            # The template opens a thought, which a random model never closes.
            return reply["error"]["message"] if status != 200 else reply["choices"][0]["message"]["reasoning_content"]

        reference = {"id": "other", "revision": 1, "contentHash": json.loads(other.read_text())["contentHash"]}
        assert ask() == ask(steering="default") != ask(steering=None) == ask(steering="off")
        assert ask(steering="other") == ask(steering=reference) not in (ask(), ask(steering=None))
        assert "another content" in ask(steering=reference | {"contentHash": "0" * 64})
        assert "has: default, other" in ask(steering="nope") == ask("/v1/messages", steering="nope")
        assert "adapter" in ask(model="lora", steering="other") != ask(model="lora")
        variants = {}, {"steering": "other"}, {"steering": None}, {"model": "lora"}
        before = [ask(**each) for each in variants]
        reload(server, str(base))
        assert [ask(**each) for each in variants] == before


def test_a_profile_for_another_model_or_with_other_content_is_refused(base, profile, tmp_path):
    fields = json.loads(profile.read_text())
    (edited := profile.with_name("edited.json")).write_text(json.dumps(fields | {"entries": fields["entries"][:1]}))
    stale = variant(profile, "stale", model=fields["model"] | {"modelId": "x"})
    other = chat_model(tmp_path, "qwen3_5_text", dtype="float32", tie_word_embeddings=True, seed=1)
    for folder, file, options, cause in [
        (other, profile, {}, "another model: its weightsHash"),
        (base, profile, {"quantize": "q8_0"}, "not quantised"),
        (base, edited, {}, "contentHash: does not match"),
        (base, stale, {}, "modelHash: is not what"),
    ]:
        with pytest.raises(LoadError, match=cause):
            runtime_host.load(folder, steering={"x": file}, draft="off", **options)


def test_the_real_model_matches_the_hook(tmp_path):
    name, entries = "HuggingFaceTB/SmolLM2-135M-Instruct", [(12, 407, 0.6), (29, 3, -0.3)]
    file = calibrate(name, tmp_path / "p.json", "--steer=12:407:0.6", "--steer=29:3:-0.3")
    with runtime_host.load(name, steering={"default": file}, draft="off") as model:
        text = "The quick brown fox jumps over the lazy dog, and then it runs far away into the woods."
        reply = model.complete(text, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    oracle = torch_model(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    sizes = medians(oracle, [each.token for each in reply])
    error, off = (
        errors(reply, lambda tokens, each=each: steered_logits(oracle, tokens, each, sizes, slice(1, None))).mean()
        for each in (entries, [])
    )
    assert error < 0.03 and off > 10 * error
