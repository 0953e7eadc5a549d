"""Tiny random models, made and saved by transformers, which then serves as the oracle."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}


def randomise(module, seed=0):
    """Set every parameter so that it matters: attention and logits are peaked, and no norm or bias is neutral."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
            else:
                parameter.copy_(noise * 0.3 + name.endswith("weight"))
    return module.eval()


def save_tiny_model(folder, model_type="llama", *, dtype="float32", sharded=False, seed=0, **config):
    """Save a random causal model, with no tokenizer, and return its folder. `config` overrides SIZES and defaults."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | config))
    randomise(model, seed).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="40KB" if sharded else "1GB")
    return folder


def edit_config(folder, *removed, **changed):
    """Rewrite a saved model's config.json."""
    file = folder / "config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key not in removed}
    file.write_text(json.dumps(config | changed))


def oracle_logits(folder, tokens, position=0):
    """transformers' float32 logits for one sequence, as an array of (tokens, vocabulary)."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    positions = torch.arange(position, position + len(tokens))
    with torch.no_grad():
        return model(torch.tensor([list(tokens)]), position_ids=positions[None]).logits[0].numpy()
