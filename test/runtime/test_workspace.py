import itertools
import random

from rocfuse.runtime.shapes.workspace import ALIGNMENT, Lifetime, plan_workspace


def test_a_chain_needs_two_buffers():
    offsets, size = plan_workspace({f"%{n}": Lifetime(1024, n, n + 1) for n in range(50)})
    assert (set(offsets.values()), size) == ({0, 1024}, 2048)


def test_small_buffers_fill_the_place_of_a_large_one():
    lifetimes = {"a": Lifetime(300, 2, 3), "b": Lifetime(300, 2, 3), "large": Lifetime(900, 0, 1)}
    assert plan_workspace(lifetimes) == ({"large": 0, "a": 0, "b": 512}, 900)


def test_nothing_to_plan():
    assert plan_workspace({}) == ({}, 0)
    assert plan_workspace({"empty": Lifetime(0, 0, 1)}) == ({"empty": 0}, 0)


def test_buffers_that_are_alive_together_never_overlap():
    rng = random.Random(0)
    for _ in range(200):
        lifetimes = {}
        for number in range(rng.randint(1, 25)):
            first, size = rng.randrange(12), rng.choice([0, 1, 256, 257, rng.randrange(5000)])
            lifetimes[f"%{number}"] = Lifetime(size, first, first + rng.randrange(5))
        offsets, total = plan_workspace(lifetimes)
        ends = {name: offsets[name] + life.bytes for name, life in lifetimes.items()}
        assert total == max(ends.values())
        assert all(offset % ALIGNMENT == 0 for offset in offsets.values())
        for (a, x), (b, y) in itertools.combinations(lifetimes.items(), 2):
            if max(x.first, y.first) <= min(x.last, y.last):
                assert max(offsets[a], offsets[b]) >= min(ends[a], ends[b])
