"""Gemma 3 and 4."""

from collections.abc import Mapping
from typing import Any, ClassVar

from runtime_host.spec import LoadError

from ..checkpoint import Tensor
from .base import Conversion, less_one
from .tensors import Stored

_LAYERS_OF_27B = 62
"""No key holds the scale of the scores, which differs in that model alone."""


class Gemma(Conversion):
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Conversion.layer_modules,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def slides(self, layer: int) -> bool:
        pattern = self.of_layer("attention.sliding_window_pattern", layer, 6)
        listed = isinstance(self.optional("attention.sliding_window_pattern"), list | bool)
        slides = bool(pattern) if listed else pattern < 1 or (layer + 1) % pattern > 0
        return slides and bool(self.optional("attention.sliding_window"))

    def config(self) -> dict[str, Any]:
        config = super().config()
        sliding = {
            "rope_theta": self.setting("rope.freq_base_swa", float, 10_000.0),
            "amplitude_scale": self.optional("rope.scaling.attn_factor"),
        }
        size = self.setting("attention.key_length_swa", int, self.head_size(0))
        if (turned := self.setting("rope.dimension_count_swa", int, size)) != size:
            raise LoadError(f"rope.dimension_count_swa is {turned}, but Gemma turns all {size} columns of a head")
        return config | {
            "sliding_window": self.optional("attention.sliding_window") or None,
            "layer_types": ["sliding_attention" if self.slides(n) else "full_attention" for n in range(self.layers)],
            "final_logit_softcapping": self.optional("final_logit_softcapping") or None,
            "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding},
            "rope_local_base_freq": sliding["rope_theta"],
        }


class Gemma3(Gemma):
    model_type = "gemma3_text"

    def config(self) -> dict[str, Any]:
        scalar = self.width // self.heads if self.layers == _LAYERS_OF_27B else self.head_size(0)
        return super().config() | {"query_pre_attn_scalar": scalar}

    def restore(self, name: str, stored: Stored) -> Tensor:
        return stored.changed(less_one) if name.endswith("norm.weight") else stored.tensor()


class Gemma4(Gemma):
    model_type = "gemma4_text"
    modules: ClassVar[Mapping[str, str]] = {
        **Gemma.modules,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Gemma.layer_modules,
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    }

    def head_size(self, layer: int) -> int:
        return self.setting("attention.key_length_swa" if self.slides(layer) else "attention.key_length", int)

    def config(self) -> dict[str, Any]:
        layers, table = range(self.layers), self.stored.get("per_layer_token_embd.weight")
        full = next((layer for layer in layers if not self.slides(layer)), 0)
        return super().config() | {
            "per_layer_config": {
                layer: {"head_dim": self.head_size(layer), "num_key_value_heads": self.kv_heads(layer)}
                for layer in layers
            },
            "attention_k_eq_v": not (self.has(full, "attn_v") or self.has(full, "attn_qkv")),
            "num_kv_shared_layers": self.setting("attention.shared_kv_layers", int, 0),
            "use_double_wide_mlp": self.of_layer("feed_forward_length", layers[-1]) > self.intermediate_size(),
            "hidden_size_per_layer_input": self.setting("embedding_length_per_layer_input", int, 0),
            "vocab_size_per_layer_input": table.shape[0] if table else 0,
            "enable_moe_block": self.has(0, "ffn_gate_inp"),
            "num_experts": self.optional("expert_count") or None,
            "top_k_experts": self.optional("expert_used_count") or None,
            "moe_intermediate_size": self.optional("expert_feed_forward_length") or None,
        }
