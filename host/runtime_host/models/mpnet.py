"""MPNet: RoBERTa, with a bias on each attention score that depends on the distance from the query to the key.

`Attend` has no bias, so each head gains a column for each position. There a key has a 1 at its own position, and a
query has its bias toward each one.
"""

from functools import cached_property

import numpy as np

from runtime_host.spec import BLOCK, Attend, Embed, Floats, Ints, KVSpace, Op, Store, Take, Weight

from .bert import Bert
from .decoder import derived

BUCKETS, EXACT, FARTHEST = 32, 8, 128
"""Half the buckets are for keys that follow. Of each half, EXACT hold one distance, and the rest widen to FARTHEST."""


def buckets(positions: int) -> Ints:
    """For each query, the bucket of each key."""
    ahead = np.arange(positions) - np.arange(positions)[:, None]
    edges = np.r_[1:EXACT, np.geomspace(EXACT, FARTHEST, BUCKETS // 2 - EXACT, endpoint=False).round(6)]
    numbers: Ints = (np.searchsorted(edges, abs(ahead), "right") + (ahead > 0) * (BUCKETS // 2)).astype(np.int32)
    return numbers


class MPNet(Bert):
    @cached_property
    def scratch(self) -> KVSpace:
        heads = self.config.num_attention_heads
        return self._blocks.scratch(heads, self.config.hidden_size + heads * self._positions)

    def attend(self, queries: Op, keys: Op, values: Op) -> Op:
        heads, added, width = self.scratch.heads, self._positions, queries.width
        own = np.arange(width, dtype=np.int32).reshape(heads, -1)

        def widened(x: Op, more: Op) -> Op:
            columns = np.arange(heads * added, dtype=np.int32).reshape(heads, -1) % more.width + width
            return Take((x, more), np.hstack([own, columns]).ravel())

        stored = Store(widened(keys, self._marks), widened(values, self._marks), self.scratch, 0)
        mixed = Attend(widened(queries, self._biases), self.scratch, 0, own.shape[1] ** -0.5, stored, causal=False)
        return Take((mixed,), (own + np.arange(heads, dtype=np.int32)[:, None] * added).ravel())

    @cached_property
    def _positions(self) -> int:
        return -(-self.context // BLOCK) * BLOCK

    @cached_property
    def _marks(self) -> Op:
        return Embed(Weight.of("positions", np.eye(self._positions)), "position")

    @cached_property
    def _biases(self) -> Op:
        """Enlarged by what the scores are then scaled by."""
        heads, positions = self.config.num_attention_heads, self._positions
        weight = self.checkpoint.weight("encoder.relative_attention_bias.weight", BUCKETS, heads)

        def table(by_bucket: Floats) -> Floats:
            return by_bucket[buckets(positions)].swapaxes(1, 2) * np.float32(self.config.hidden_size / heads) ** 0.5

        return Embed(derived(weight, table, positions, heads * positions), "position")
