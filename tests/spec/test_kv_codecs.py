"""The coded KV formats: against Eliza-1's fixtures, and against their definitions on inputs of our own."""

import json

import numpy as np
import pytest

from runtime_host.spec import GOLDEN, kv_tables
from runtime_host.spec.kv_codecs import _best_path, codec
from runtime_host.spec.sampling import mix
from support.servers import SHARED_DATA

ELIZA = SHARED_DATA.parent / "formats" / "eliza"
# The bytes for 128 values, and the squared error on Gaussian values as a share of their variance.
CODECS = {
    "turbo4": (72, 0.0095),
    "polar": (82, 0.0098),
    "polar_residual": (82, 0.0115),
    "turbo3": (56, 0.035),
    "tbq3": (56, 0.035),
    "turbo3_tcq": (52, 0.023),
    "qjl": (34, 0.3),
}


def published(name):
    if not (ELIZA / name).exists():
        pytest.skip(f"{name} is not beside the repository")
    return json.loads((ELIZA / name).read_text())


def runs(x, coder):
    return np.float32(x).reshape(len(x), -1, coder.run)


@pytest.mark.parametrize("name", ["turbo3", "turbo4", "turbo3_tcq", "polar", "polar_residual"])
def test_fixtures_reproduce(name):
    fixture, coder = published(f"fixture-{name.replace('residual', 'qjl')}.json"), codec(name)
    blocks = coder.encode(runs(fixture["x_input_rows"], coder))
    assert blocks.ravel().tolist() == fixture["k_blocks"]
    rows = coder.decode(blocks) if name.startswith("polar") else coder.unpack(blocks)  # Turbo's queries come rotated.
    for scores in ("expected_scores", "x_upstream_scores"):
        np.testing.assert_allclose(rows.reshape(8, 128) @ fixture["q"], fixture[scores], atol=2e-5)


def test_the_qjl_fixture_reproduces_with_its_own_projection():
    fixture, coder = published("fixture-qjl.json"), codec("qjl")
    draws = [mix(int(fixture["x_projection_seed"], 16) + GOLDEN * n) >> 11 & 0xFFFFFF for n in range(1, 50_001)]
    points = np.reshape(draws, (-1, 2)) / 2**23 - 1  # Marsaglia's polar method makes them Gaussian.
    points = points[np.square(points).sum(1) < 1][: 128 * 128]
    squares = np.square(points).sum(1, keepdims=True)
    projection = (points * np.sqrt(-2 * np.log(squares) / squares)).reshape(128, 256)
    np.testing.assert_allclose(fixture["x_query_row"] @ projection, fixture["q_sketch"], atol=1e-4)

    keys = np.float32(fixture["x_input_rows"])
    blocks = coder.pack(np.float32(keys @ projection), np.linalg.norm(keys, axis=1, keepdims=True))
    assert blocks.ravel().tolist() == fixture["k_blocks"]
    scores = coder.unpack(blocks) @ fixture["q_sketch"] / 128**0.5  # Our projection's columns have a norm of 1.
    np.testing.assert_allclose(scores, fixture["x_upstream_scores"], atol=2e-5)


def test_the_tables_are_the_published_ones():
    theirs = published("kernel-tables.json")
    for name in ("turbo3", "turbo4", "tbq3", "polar"):
        assert list(getattr(kv_tables, name.upper())) == theirs[f"{name}_centroids"]
    assert list(kv_tables.TRELLIS) == theirs["turbo3_tcq_codebook"]


@pytest.mark.parametrize("run", [128, 64, 32])
@pytest.mark.parametrize("name", CODECS)
def test_size_and_error(name, run):
    coder, (size, error) = codec(name, run), CODECS[name]
    x = runs(np.random.default_rng(0).normal(size=(200, 128)) * 40, coder)
    blocks = coder.encode(x)
    assert run < 128 or blocks[0].size == size
    error *= {"polar_residual": 1.6, "qjl": 0.5}.get(name, 1) if run < 128 else 1
    assert error / 2 < np.square(coder.decode(blocks) - x).mean() / x.var() < error
    assert not coder.decode(coder.encode(x * 0)).any()
    np.testing.assert_array_equal(coder.encode(x[7]), blocks[7])


@pytest.mark.parametrize("name", CODECS)
def test_rotations_are_orthogonal_and_rotate_back_is_their_transpose(name):
    coder = codec(name, 64)
    matrix = coder.rotate(np.eye(coder.run, dtype=np.float32))
    for part in np.split(matrix, len(coder.rotations), axis=1):
        np.testing.assert_allclose(part @ part.T, np.eye(coder.run), atol=1e-6)
    np.testing.assert_allclose(coder.rotate_back(np.eye(coder.width, dtype=np.float32)), matrix.T, atol=1e-6)


def test_qjl_scores_are_unbiased_even_for_keys_with_outliers():
    rng, coder = np.random.default_rng(0), codec("qjl")
    keys = np.float32(rng.normal(size=(500, 128)) + 30 * np.eye(128)[rng.integers(128, size=500)])
    assert (coder.decode(coder.encode(keys)) * keys).sum() / (keys * keys).sum() == pytest.approx(1, abs=0.02)


def test_the_trellis_search_finds_the_best_of_all_streams():
    rng = np.random.default_rng(0)
    table, rows = np.float32(rng.normal(size=16)), np.float32(rng.normal(size=(20, 5)))
    paths = np.array([[stream >> 2 * n & 15 for n in range(5)] for stream in range(1 << 12)])
    best = paths[np.square(table[paths] - rows[:, None]).sum(2).argmin(1)]
    np.testing.assert_array_equal(_best_path(rows, table, 2), best)


def test_a_scale_halfway_between_two_float16_values_rounds_up():
    block = codec("polar").encode(np.float32([1 + 2**-11] + [0] * 127))
    assert block[:2].view(np.float16) == 1 + 2**-10
