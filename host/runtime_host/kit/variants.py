"""Rules for adapters and steering."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from runtime_host.spec import Artifact, Decode, Floats, Obstacle, Prefill, Steering

from .rules import Inapplicable, Topic, expect, refused
from .subject import NEAR, Subject

VARIANTS = Topic("variants", "capabilities", "variants", "logprobs")
RANK, ALPHA = 3, 6


def _adapted(subject: Subject) -> tuple[Path, Artifact]:
    """An adapter for the kit's model, and a copy of the model with the adapter added to its weights."""
    if not subject.own_model:
        raise Inapplicable("The kit has an adapter only for its own model.")
    model, rng = subject.artifact.path, np.random.default_rng(0)
    adapter, merged = model.with_name("adapter"), shutil.copytree(model, model.with_name("merged"), dirs_exist_ok=True)
    weights, pairs = load_file(model / "model.safetensors"), dict[str, Floats]()
    for module in "model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj":
        rows, columns = weights[f"{module}.weight"].shape
        down, up = (
            np.asarray(rng.standard_normal(shape, np.float32) / 4, np.float32)
            for shape in ((RANK, columns), (rows, RANK))
        )
        pairs |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
        weights[f"{module}.weight"] = weights[f"{module}.weight"] + ALPHA / RANK * up @ down
    save_file(weights, merged / "model.safetensors")
    adapter.mkdir(exist_ok=True)
    save_file(pairs, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}))
    return adapter, Artifact(merged)


@VARIANTS.rule("VariantHooks.lora_load")
def adapters(subject: Subject) -> None:
    """A lane with an adapter answers as the merged model does, its neighbour as before, and it keeps its adapter."""
    (folder, merged), driver, prompt, plain = _adapted(subject), subject.open(), subject.prompt()[:9], subject.greedy()
    before = driver.reply(prompt, plain)
    [adapter] = driver.engine.lora_load([folder])
    lanes = [driver.admit(prompt, how) for how in (plain, replace(plain, adapter=adapter.handle, namespace="adapted"))]
    driver.tick(prefills=[Prefill(lane, 0, len(prompt)) for lane in lanes])
    driver.tick(decodes=[Decode(lane) for lane in lanes])
    with refused(Obstacle.BUSY, "unloading an adapter that a lane has"):
        driver.engine.lora_unload(adapter.handle)
    driver.expect_same(driver.finish(lanes[0]), before, "the reply beside an adapted lane")
    wanted = subject.open("reference", merged).reply(prompt, plain)
    driver.expect_same(driver.finish(lanes[1]), wanted, "the adapted reply", exactly=False)
    driver.engine.lora_unload(adapter.handle)
    driver.expect_same(driver.reply(prompt, plain), before, "the reply once the adapter is unloaded")


@VARIANTS.rule("Steering")
def steering(subject: Subject) -> None:
    """Steering changes its own lane's reply, and only from its first position on."""
    driver, prompt, plain = subject.open(), subject.prompt()[:9], subject.greedy()
    before = driver.reply(prompt, plain)
    driver.engine.steering_register([(0, 5)])
    late, whole = (
        driver.reply(prompt, replace(plain, steering=Steering(((0, 5, 100.0),), start), namespace=str(start)))
        for start in (len(prompt) + plain.max_tokens, 0)
    )
    driver.expect_same(late, before, "the reply that ends before its steering starts", exactly=False)
    one, other = whole.tokens[0], before.tokens[0]
    expect(one.token != other.token or abs((one.logprob or 0) - (other.logprob or 0)) > NEAR, "it changes nothing")
    driver.expect_same(driver.reply(prompt, plain), before, "a reply with no steering")
