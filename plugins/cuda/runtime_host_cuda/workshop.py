"""What the programs of one Device share."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime_host.spec import StateSpace, Weight

from .gpu import Gpu
from .matrices import Matrix
from .pools import Pool


class Workshop:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.moves = 0
        """How often a pool has moved, which spoils every captured graph."""
        self.pools: dict[StateSpace, Pool] = {}
        self.matrices: WeakValueDictionary[Weight, Matrix] = WeakValueDictionary()
        """The latest that holds each weight. It lasts for as long as a program uses it."""

    def pool(self, space: StateSpace) -> Pool:
        if space not in self.pools:
            self.pools[space] = Pool(self.gpu, space)
        return self.pools[space]

    def matrix(self, weights: Sequence[Weight], paired: bool = False, experts: int = 1) -> Matrix:
        matrix = self.matrices.get(weights[0])
        if not matrix or (matrix.weights, matrix.paired, matrix.experts) != (tuple(weights), paired, experts):
            matrix = Matrix(self.gpu, weights, paired, experts)
            self.matrices.update(dict.fromkeys(weights, matrix))
        return matrix

    def constant(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values.ravel(), device=self.gpu.device)
