"""Each row's own adapter."""

import numpy as np

from runtime_host.spec import Weight
from support.interpreter import INTERPRETING
from support.pairs import CHOICES, INPUTS, OUTPUTS, PAIRS, adapting, assert_adapted


def test_each_row_gets_its_own_pair_or_keeps_its_product(device):
    assert_adapted(adapting(device)())


def test_a_row_has_the_same_bits_in_any_batch_and_in_a_replayed_graph(device):
    run = adapting(device)
    whole = run()
    for rows in [[row] for row in range(len(CHOICES))] + [[9, 1, 3], [2, 0, 7, 10], [4, 10, 0]]:
        assert run(rows).tobytes() == whole[rows].tobytes()
    assert not INTERPRETING or device._gpu.replays == len(CHOICES) + 1


def test_a_row_reads_no_other_pair(device):
    poison = Weight.of("down", np.full((33, INPUTS), np.nan)), Weight.of("up", np.full((OUTPUTS, 33), np.nan)), np.nan
    rows, choices = [0, 2, 3], np.zeros_like(CHOICES)
    for pair in PAIRS:
        alone = adapting(device, [pair])(rows, choices)
        among = adapting(device, [poison, pair, poison])([*rows, 7], np.where(CHOICES == 0.5, 0, choices + 1))
        assert among[:3].tobytes() == alone.tobytes() and np.isfinite(alone).all() and np.isnan(among[3]).all()
