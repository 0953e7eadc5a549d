"""Placing prompts, with no cluster."""

import random
from collections import Counter

import pytest

from runtime_host.serving.cluster.affinity import Holdings, place


def words(rng, count):
    return [rng.randrange(50_000) for _ in range(count)]


@pytest.mark.parametrize("system", [0, 30, 4000])
@pytest.mark.parametrize("overlap", [0, 24], ids=["one at a time", "together"])
def test_conversations_stay_put_and_spread_whatever_they_share(system, overlap):
    rng, loads = random.Random(system), {Holdings(10**6, 64): 0 for _ in range(3)}
    shared = words(rng, system)
    chats, homes, running = [[*shared] for _ in range(60)], {}, []
    for index in [*range(60), *rng.choices(range(60), k=600)]:
        chats[index] += words(rng, rng.randrange(40, 200))
        chosen = place(loads, "", [*chats[index], 1, 2, 3])  # A template's opening of a reply need not stay.
        assert homes.setdefault(index, chosen) is chosen or max(loads.values()) > 2 * min(loads.values()) + 4
        homes[index] = chosen
        loads[chosen] += 1
        running.append(chosen)
        if len(running) > overlap:
            loads[running.pop(0)] -= 1
    assert all(16 <= count <= 24 for count in Counter(homes.values()).values())


def test_copies_of_one_prompt_spread():
    loads, prompt = {Holdings(10**6, 64): 0 for _ in range(2)}, words(random.Random(0), 5000)
    for _ in range(16):
        loads[place(loads, "", prompt)] += 1
    assert [*loads.values()] == [8, 8]


@pytest.mark.parametrize(("tokens", "load", "stays"), [(100, 4, True), (100, 5, False), (30_000, 64, True)])
def test_a_conversation_leaves_a_busy_replica_only_if_that_is_cheap(tokens, load, stays):
    home, other, prompt = Holdings(10**6, 64), Holdings(10**6, 64), words(random.Random(0), tokens)
    place({home: 0}, "", prompt)
    assert (place({home: load, other: 0}, "", [*prompt, 7]) is home) == stays


def test_a_prefix_is_held_only_in_its_namespace_and_until_the_pool_has_turned_over():
    home, other, rng = Holdings(1024, 64), Holdings(1024, 64), random.Random(0)
    place({home: 0}, "a", prompt := words(rng, 512))
    assert place({home: 1, other: 0}, "a", prompt) is home
    assert place({home: 1, other: 0}, "b", prompt) is other
    place({home: 0}, "a", words(rng, 1024))
    assert place({home: 1, other: 0}, "a", prompt) is other
    assert len(home.branches) == 64
