"""Low-rank adapters, of which each row has its own."""

from .core import Linear, Map, Op, op
from .ops import repeat
from .weights import Weight


@op
class Adapt(Op):
    """`product + up(scale * down(x))`, with products as in `Linear`, and a pair of matrices chosen for each row.

    `choice` has one column, and rounded down it is the number of the row's pair. A row with no such pair keeps
    `product`. A row's bits do not depend on the other pairs.
    """

    product: Op
    x: Op
    choice: Op
    downs: tuple[Weight, ...]
    ups: tuple[Weight, ...]
    scales: tuple[float, ...]

    def measure(self) -> int:
        self.require(self.choice.width == 1 and len(self.downs) == len(self.ups) == len(self.scales), "bad counts")
        for down, up in zip(self.downs, self.ups, strict=True):
            fits = (down.shape[1], up.shape) == (self.x.width, (self.product.width, down.shape[0]))
            self.require(fits, f"{down.name} and {up.name} do not fit")
        return self.product.width

    def lower(self) -> Op:
        """Runs every pair on every row."""
        result = self.product
        for number, (down, up, scale) in enumerate(zip(self.downs, self.ups, self.scales, strict=True)):
            chosen = Map("less", (self.choice, number + 1.0)) - Map("less", (self.choice, float(number)))
            result = result + Linear(Linear(self.x, down) * repeat(chosen * scale, down.shape[0]), up)
        return result
