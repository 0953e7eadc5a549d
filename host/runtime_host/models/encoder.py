"""The blocks of transformers that have biases and LayerNorm: text, speech and vision encoders."""

from dataclasses import dataclass

from runtime_host.spec import Activation, Attend, KVSpace, LayerNorm, Nonlinearity, Op, Store

from .checkpoint import Checkpoint


@dataclass
class Blocks:
    checkpoint: Checkpoint
    epsilon: float
    activation: Nonlinearity

    def linear(self, x: Op, name: str, width: int, bias: bool = True) -> Op:
        product = self.checkpoint.product(x, f"{name}.weight", width)
        return product + self.checkpoint.weight(f"{name}.bias", width) if bias else product

    def norm(self, x: Op, name: str) -> Op:
        scale, bias = (self.checkpoint.weight(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return LayerNorm(x, scale, bias, self.epsilon)

    def mlp(self, x: Op, first: str, second: str, inner: int) -> Op:
        return self.linear(Activation(self.activation, self.linear(x, first, inner)), second, x.width)

    def scratch(self, heads: int, width: int) -> KVSpace:
        """One layer serves a whole encoder, whose layers each read their keys before the next has any to write."""
        return KVSpace("scratch", 1, heads, width // heads, self.checkpoint.precision)

    def attend_both_ways(self, queries: Op, keys: Op, values: Op, scratch: KVSpace) -> Op:
        """Each row over all of its sequence, which must be in the batch whole."""
        return Attend(queries, scratch, 0, scratch.head_size**-0.5, Store(keys, values, scratch, 0), causal=False)
