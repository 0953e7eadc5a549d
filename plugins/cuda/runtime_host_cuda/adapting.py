"""Launches low-rank adapters. Their weights belong to the program, and go with it."""

from collections.abc import Callable

import numpy as np

from runtime_host.spec import Adapt

from .context import Context, domain
from .gpu import Grid
from .kernels.adapters import COLUMNS, RANKS, ROWS, project_down, project_up
from .steps import Buffer, Shape, cdiv


def add_adapters(context: Context, op: Adapt, product: Buffer, x: Buffer, choices: Buffer) -> None:
    table, constant, ranks = domain(op), context.shop.constant, [down.shape[0] for down in op.downs]
    downs = constant(np.concatenate([down.floats() for down in op.downs]))
    ups = constant(np.concatenate([up.floats().T for up in op.ups]))
    starts, scales = constant(np.cumsum([0, *ranks], dtype=np.int32)), constant(np.array(op.scales, np.float32))
    both = context.feed[table], choices, starts, len(ranks), context.buffer(op, width=max(ranks)), max(ranks)

    def grid(tiles: int) -> Callable[[Shape], Grid]:
        return lambda shape: (cdiv(shape[table], ROWS.value), tiles)

    launch = context.steps.launch
    launch(project_down, grid(cdiv(max(ranks), RANKS.value)), *both, x, downs, scales, INPUTS=op.x.width)
    launch(project_up, grid(cdiv(op.width, COLUMNS.value)), *both, product, ups, context.result(op), WIDTH=op.width)
