"""Adapters made by PEFT, and steering by a hook in torch, which are the oracles for ours."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def torch_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def save_adapter(folder, base, *, seed=0, size=0.3, dtype=torch.float32, **config):
    torch.manual_seed(seed)
    model = get_peft_model(torch_model(base), LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=size / parameter.shape[-1] ** 0.5)
    model.to(dtype).save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logits(base, adapter, tokens):
    return PeftModel.from_pretrained(torch_model(base), adapter)(torch.tensor([tokens])).logits[0]


@torch.no_grad()
def layer_norms(model, tokens):
    """By layer, the length of its output at each position after the first."""
    norms = []
    hooks = [
        layer.register_forward_hook(lambda _, __, out: norms.append(out[0, 1:].norm(dim=1)))
        for layer in model.model.layers
    ]
    model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return norms


@torch.no_grad()
def steered_logits(model, tokens, entries, medians, positions, dtype=torch.float32):
    hooks = []
    for layer, neuron, dose in entries:
        down = model.model.layers[layer].mlp.down_proj
        delta = (dose * medians[layer] / down.weight[:, neuron].norm()).to(dtype)

        def add(_, inputs, neuron=neuron, delta=delta):
            inputs[0][0, positions, neuron] += delta

        hooks.append(down.register_forward_pre_hook(add))
    logits = model(torch.tensor([tokens])).logits[0]
    for hook in hooks:
        hook.remove()
    return logits
