"""The Qwen family."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from runtime_host.spec import Floats, LoadError

from ..checkpoint import Tensor
from .base import Conversion, Named, less_one, transposed
from .header import Header
from .tensors import Stored

_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


class Qwen2(Conversion):
    model_type = "qwen2"


class Qwen3(Conversion):
    model_type = "qwen3"


class Qwen3Moe(Conversion):
    model_type = "qwen3_moe"
    layer_modules: ClassVar[Mapping[str, str]] = {**Conversion.layer_modules, **_EXPERTS}

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "num_experts": self.setting("expert_count", int),
            "num_experts_per_tok": self.setting("expert_used_count", int),
            "moe_intermediate_size": self.setting("expert_feed_forward_length", int),
            "norm_topk_prob": True,
            "mlp_only_layers": [layer for layer in range(self.layers) if self.has(layer, "ffn_down")],
        }

    def intermediate_size(self) -> int:
        return self.setting("feed_forward_length", int, 0) or self.setting("expert_feed_forward_length", int)


class Qwen35(Conversion):
    """The converter lists value heads by their rank within a key head's group, where the model has them by group."""

    model_type = "qwen3_5_text"
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Conversion.layer_modules,
        **_EXPERTS,
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self._key_heads, self._value_heads, self._values, self._key_size = (
            self.setting(f"ssm.{key}", int) for key in ("group_count", "time_step_rank", "inner_size", "state_size")
        )
        widest = max(max(stored.shape) for stored in self.stored.values())
        if max(self._values, self._value_heads, self._key_heads * self._key_size) > widest:
            raise LoadError(f"the header of {header.file.path.name} implies delta nets wider than any of its tensors")
        predicting = range(
            self.layers - min(self.setting("nextn_predict_layers", int, 0), self.layers - 1), self.layers
        )
        self.layers -= len(predicting)
        for name in [name for name in self.stored if name.startswith(tuple(f"blk.{n}." for n in predicting))]:
            self.stored[f"mtp.{name}"] = self.stored.pop(name)

    def config(self) -> dict[str, Any]:
        kinds = ["linear_attention" if self.has(n, "ssm_out") else "full_attention" for n in range(self.layers)]
        return super().config() | {
            "layer_types": kinds,
            "linear_conv_kernel_dim": self.setting("ssm.conv_kernel", int),
            "linear_key_head_dim": self._key_size,
            "linear_value_head_dim": self._values // self._value_heads,
            "linear_num_key_heads": self._key_heads,
            "linear_num_value_heads": self._value_heads,
        }

    def parts(self, module: str, stored: Stored, layer: int) -> Named:
        joined = {
            "attn_qkv_gate": {"attn_qkv": stored.shape[0] - self._values, "attn_gate": self._values},
            "ssm_beta_alpha": {"ssm_beta": stored.shape[0] - self._value_heads, "ssm_alpha": self._value_heads},
        }
        if module in joined:
            return stored.split(joined[module])
        return [(module, stored)] if self.has(layer, "ssm_out") else super().parts(module, stored, layer)

    def restore(self, name: str, stored: Stored) -> Tensor:
        part = name.partition(".linear_attn.")[2].removesuffix(".weight")
        if not part and name.endswith("norm.weight"):
            return stored.changed(less_one)
        if name.endswith("shared_expert_gate.weight"):
            return stored.reshaped(1, stored.shape[-1]).tensor()
        if (group := self._value_heads // self._key_heads) > 1 and part and part != "norm":
            each = 1 if part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else self._values // self._value_heads
            if part == "out_proj":  # Blocks span its heads, so it stays as it is, and its inputs move.
                return stored.tensor()._replace(columns=transposed(self._key_heads, group, each))
            keys = 2 * self._key_heads * self._key_size if part in ("in_proj_qkv", "conv1d") else 0
            stored = stored.reordered(np.r_[:keys, keys + transposed(group, self._key_heads, each)])
        if part == "conv1d":
            return stored.reshaped(stored.shape[0], 1, stored.shape[-1]).tensor()
        return stored.changed(_log_of_negative) if part == "A_log" else stored.tensor()


class Qwen35Moe(Qwen35, Qwen3Moe):
    model_type = "qwen3_5_moe_text"

    def config(self) -> dict[str, Any]:
        shared = self.setting("expert_shared_feed_forward_length", int)
        return super().config() | {"shared_expert_intermediate_size": shared}


def _log_of_negative(values: Floats) -> Floats:
    return np.log(-values)
