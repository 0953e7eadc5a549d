"""Undoes what llama.cpp's converter does to a config and to tensors. A subclass adds one architecture's part."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from runtime_host.spec import Floats, Ints, LoadError

from ..checkpoint import Checkpoint, Tensor
from .header import Header, Strings
from .tensors import Stored, find_tensors

T = TypeVar("T")
Named = Iterable[tuple[str, Stored]]

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(.*)", re.DOTALL)
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
"""`yarn_attn_factor` is left out, as in llama.cpp. The converter also fills it from vLLM's `attn_factor`, which is not
an amplitude: DeepSeek-R1-0528-Qwen3-8B has 0.878 there, and both llama.cpp and transformers run it at 1.139.
"""


class Conversion:
    model_type: ClassVar[str]
    modules: ClassVar[Mapping[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_modules: ClassVar[Mapping[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }
    """By a tensor's whole name within its layer, or by what comes before ".weight" or ".bias"."""

    def __init__(self, header: Header) -> None:
        self._path, self._metadata = header.file.path, header.metadata
        self._prefix = f"{header.metadata['general.architecture']}."
        self.stored = find_tensors(header)
        if "token_embd.weight" not in self.stored:
            raise LoadError(f"{self._path} lacks tensor 'token_embd.weight'")
        self.layers = self.setting("block_count", int)
        self.width = self.setting("embedding_length", int)
        self.heads = self.of_layer("attention.head_count", 0)
        if self.layers > len(self.stored):
            raise LoadError(f"{self._path} has too few tensors for its {self.layers} layers")

    def checkpoint(self) -> Checkpoint:
        fields = self.config() | {"model_type": self.model_type}
        tensors: dict[str, Tensor] = {}
        for name, stored in (named for item in self.stored.items() for named in self._renamed(*item)):
            if name in tensors:
                raise LoadError(f"{self._path} has two tensors that stand for {name!r}")
            tensors[name] = self.restore(name, stored)
        quantised = any(stored.quantised for stored in self.stored.values())
        return Checkpoint(fields, tensors, f"the header of {self._path.name}", quantised)

    def _renamed(self, name: str, whole: Stored) -> Named:
        """One that is unknown keeps its name, by which it is refused."""
        layer, module, suffix = match.groups() if (match := _NAME.fullmatch(name)) else (None, name, "")
        known, prefix = (self.layer_modules, f"model.layers.{layer}.") if layer else (self.modules, "")
        for part, stored in self.parts(module, whole, int(layer)) if layer else [(module, whole)]:
            if part + suffix in known:
                yield prefix + known[part + suffix], stored
            else:
                yield (prefix + known[part] + suffix if part in known else name), stored

    def has(self, layer: int, module: str) -> bool:
        return f"blk.{layer}.{module}.weight" in self.stored

    def setting(self, key: str, kind: type[T], default: T | None = None) -> T:
        """One of the architecture's own keys. An integer with no default must be positive."""
        return self._checked(key, self.optional(key), kind, default)

    def of_layer(self, key: str, layer: int, default: int | None = None) -> int:
        """A setting that may be a list, with an entry for each layer."""
        value = self.optional(key)
        return self._checked(key, value[layer] if isinstance(value, list) and value[layer:] else value, int, default)

    def optional(self, key: str) -> Any:
        return self._metadata.get(self._prefix + key)

    def _checked(self, key: str, value: object, kind: type[T], default: T | None) -> T:
        if value is None and default is not None:
            return default
        if not isinstance(value, kind) or (isinstance(value, int) and value < (default is None)):
            found = "is missing" if value is None else f"cannot be {value!r:.60}"
            raise LoadError(f"the header of {self._path.name}: {self._prefix}{key} {found}")
        return value

    def kv_heads(self, layer: int) -> int:
        return self.of_layer("attention.head_count_kv", layer, self.heads)

    def head_size(self, layer: int) -> int:
        return self.setting("attention.key_length", int, self.width // self.heads)

    def config(self) -> dict[str, Any]:
        """It takes out of `stored` any tensor that stands for a setting."""
        vocabulary, tokens = self.stored["token_embd.weight"].shape[0], self._metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, Strings) and tokens.count != vocabulary:
            raise LoadError(f"{self._path} has {tokens.count} tokens in its tokenizer, and embeddings for {vocabulary}")
        if self.optional("attention.causal") is False:
            raise LoadError(f"{self._path} is not a causal model")
        if self.setting("expert_group_count", int, 0) > 1:
            raise LoadError(f"{self._path} routes its experts in groups (expert_group_count), which is not supported")
        if rotated := [key for key in self._metadata if ".hadamard." in key]:
            raise LoadError(f"{self._path} has rotated weights ({rotated[0]}), which are not supported")
        return {
            "vocab_size": vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.intermediate_size(),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads(0),
            "head_dim": self.head_size(0),
            "max_position_embeddings": self.setting("context_length", int),
            "rms_norm_eps": self.setting("attention.layer_norm_rms_epsilon", float),
            "tie_word_embeddings": "output.weight" not in self.stored,
            "attention_bias": "blk.0.attn_output.bias" in self.stored,
            "mlp_bias": "blk.0.ffn_down.bias" in self.stored,
            "rope_parameters": self.rope(),
        }

    def intermediate_size(self) -> int:
        return self.of_layer("feed_forward_length", 0)

    def rope(self) -> dict[str, Any]:
        factor = self.optional("rope.scaling.factor") or self.optional("rope.scale_linear") or 1
        kind = self.setting("rope.scaling.type", str, "linear")
        if kind == "none" or (factor == 1 and kind in ("linear", "yarn")):
            kind, factor = "default", 1
        rope: dict[str, Any] = {"rope_type": kind, "factor": factor}
        rope |= {name: self.optional(f"rope.scaling.{key}") for name, key in _YARN.items()}
        rope["original_max_position_embeddings"] = rope["original_max_position_embeddings"] or None
        plain = kind in ("default", "linear") and isinstance(factor, int | float)
        if plain and (divisors := self.stored.pop("rope_freqs.weight", None)):
            rope = {"rope_type": "divided", "divisors": (divisors.read() * factor).tolist()}
        rope["amplitude_scale"] = self.optional("rope.scaling.attn_factor")
        rope["rope_theta"] = self.setting("rope.freq_base", float, 10_000.0)
        if (turned := self.setting("rope.dimension_count", int, 0)) and (size := self.head_size(self.layers - 1)):
            rope["partial_rotary_factor"] = turned / size
        return {name: value for name, value in rope.items() if value is not None}

    def parts(self, module: str, stored: Stored, layer: int) -> Named:
        """Takes apart what the converter joined, into GGUF's own modules."""
        if module != "attn_qkv":
            return [(module, stored)]
        keys = self.kv_heads(layer) * self.head_size(layer)
        return stored.split({"attn_q": stored.shape[0] - 2 * keys, "attn_k": keys, "attn_v": keys})

    def restore(self, name: str, stored: Stored) -> Tensor:
        """The tensor that had this name before the conversion."""
        return stored.tensor()


def transposed(rows: int, columns: int, each: int = 1) -> Ints:
    """The order that reads a grid down its columns, where each cell is a run of `each`."""
    return np.arange(rows * columns * each, dtype=np.int32).reshape(rows, columns, each).swapaxes(0, 1).ravel()


def less_one(norm: Floats) -> Floats:
    """Where a model adds 1 to a norm's weights, the converter has done so. Adding it again gives the same bits."""
    return norm - 1
