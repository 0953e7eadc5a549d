"""The kit's own model: a Llama of two small layers, with random weights and a tokenizer of bytes."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
WIDTH, INNER, STORED, LAYERS = 64, 96, 32, 2
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "


def byte_tokenizer(special: Sequence[str]) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def save_tiny_model(folder: Path, seed: int = 0) -> Path:
    tokenizer = byte_tokenizer([END])
    vocabulary = tokenizer.get_vocab_size()
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": WIDTH // STORED,
        "num_key_value_heads": 1,
        "max_position_embeddings": 512,
        "eos_token_id": tokenizer.token_to_id(END),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (WIDTH,)}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, WIDTH))
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (WIDTH, WIDTH)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (STORED, WIDTH)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (INNER, WIDTH)),
        "mlp.down_proj": (WIDTH, INNER),
    }
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    save_model(folder, config, {f"{name}.weight": shape for name, shape in shapes.items()}, tokenizer, seed)
    words = {"tokenizer_class": "TokenizersBackend", "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(words))
    return folder


def save_model(
    folder: Path, config: Mapping[str, object], shapes: Mapping[str, Sequence[int]], tokenizer: Tokenizer, seed: int = 0
) -> None:
    """With random tensors of the shapes given."""
    rng = np.random.default_rng(seed)
    tensors = {
        name: noise * 1.5 / math.prod(shape[1:]) ** 0.5 if shape[1:] else noise * 0.3 + name.endswith("weight")
        for name, shape in shapes.items()
        for noise in [rng.standard_normal(shape, np.float32)]
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))
