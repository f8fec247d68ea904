"""Index arithmetic against plain integers, on every value of a few small variables."""

import math
import random

import numpy as np
import pytest

from rocfuse.elements.index import (
    DivMod,
    Var,
    constant,
    exclusive_or,
    lesser,
    mask_of,
    never_holds,
    total,
    within,
)
from rocfuse.elements.position import Position, unflatten
from rocfuse.lowering.emit import lanes

SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)


def grid(*variables):
    """Each variable's values, along an axis of its own."""
    return dict(zip(variables, np.indices([var.extent for var in variables])))


def value_of(index, values):
    result = index.constant + 0 * next(iter(values.values()))
    for atom, factor in index.factors.items():
        if isinstance(atom, Var):
            part = values[atom]
        elif isinstance(atom, DivMod):
            operand = value_of(atom.of, values)
            assert operand.min() >= 0, "kernels divide without a sign"
            part = operand // atom.divisor
            part = part % atom.modulus if atom.modulus else part
        else:
            part = np.maximum(value_of(atom.of, values), 0)
        result = result + factor * part
    return result


def holds(mask, values):
    return np.all([value_of(c, values) >= 0 for c in (constant(0), *mask)], axis=0)


def expressions(rng, values, count):
    """Pairs of an Index and the integers that the same steps give."""
    made = [(var.index, numbers) for var, numbers in values.items()]
    for _ in range(count):
        (x, a), (y, b) = rng.choice(made[-4:]), rng.choice(made)
        n, m, k = rng.choice(SIZES), rng.choice(SIZES), rng.randint(-9, 9)
        match rng.randrange(14):
            case 0:
                pair = x + y, a + b
            case 1:
                pair = x - y, a - b
            case 2:
                pair = k + x, k + a
            case 3:
                pair = k - x, k - a
            case 4:
                pair = k * x, k * a
            case 5:
                pair = x * n + y, a * n + b
            case 6:
                pair = x // n, a // n
            case 7:
                pair = x % n, a % n
            case 8:
                pair = x // n % m, a // n % m
            case 9:
                pair = x.at_least(k), np.maximum(a, k)
            case 10:
                pair = x.at_most(k), np.minimum(a, k)
            case 11:
                pair = lesser(x, y), np.minimum(a, b)
            case 12:
                pair = exclusive_or(x, y, n & -n), a ^ (b % (n & -n))
            case _:
                pair = total([x % n * k, y, x // n % m * n * k]), a % (n * m) * k + b
        made.append(pair)
    return made[len(values) :]


def variables(rng):
    return [Var(name, rng.choice(SIZES[:8])) for name in "xyz"]


@pytest.mark.parametrize("seed", range(4))
def test_operators_bounds_alignment_and_stride(seed):
    rng = random.Random(seed)
    for _ in range(60):
        values = grid(*variables(rng))
        for index, numbers in expressions(rng, values, 10):
            assert np.array_equal(value_of(index, values), numbers), index
            assert index.low <= numbers.min() and numbers.max() <= index.high, index
            assert not (numbers % index.alignment if index.alignment else numbers).any(), index
            assert np.array_equal(holds(within(index, 7), values), (numbers >= 0) & (numbers < 7))
            assert not never_holds(mask_of(index)) or numbers.max() < 0
            for axis, var in enumerate(values):
                if (stride := index.stride(var)) is not None:
                    assert (np.diff(numbers, axis=axis) == stride).all(), index


@pytest.mark.parametrize("seed", range(2))
def test_substitution_is_simultaneous(seed):
    rng = random.Random(seed)
    for _ in range(80):
        values = grid(*variables(rng))
        chosen = {
            var: expressions(rng, values, 3)[-1][0] % var.extent
            for var in rng.sample(list(values), 2)
        }
        moved = values | {var: value_of(index, values) for var, index in chosen.items()}
        for index, _ in expressions(rng, values, 6):
            assert np.array_equal(
                value_of(index.substitute(chosen), values), value_of(index, moved)
            ), index


def test_bounds_remove_divisions():
    t, v = Var("t", 1000).index, Var("v", 8).index
    assert (8 * t + v) // 256 == t // 32
    assert (8 * t + v) % 8 == v
    assert t // 12 * 12 + t // 4 % 3 * 4 + t % 4 == t


def test_an_index_is_not_compared_with_a_number():
    with pytest.raises(TypeError, match="3 is no number"):
        _ = constant(3) == 3


def test_depth_needs_no_recursion():
    x, y = Var("x", 1009), Var("y", 1009)
    index, number = x.index, 5
    for _ in range(1500):
        index, number = (index * 7 + 3) % 1009, (number * 7 + 3) % 1009
    assert index.substitute({x: y.index}).substitute({y: constant(5)}) == constant(number)


def shape_of(rng, size):
    shape = []
    while size > 1 or rng.random() < 0.3:
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return tuple(rng.sample(shape, len(shape)))


@pytest.mark.parametrize("seed", range(2))
def test_positions_follow_numpy_s_views(seed):
    rng = random.Random(seed)
    for _ in range(100):
        size = rng.choice([1, 6, 24, 60, 64, 72, 210])
        element = Var("element", size)
        values, numbers = grid(element), np.arange(size).reshape(shape_of(rng, size))
        position = Position.flat(numbers.shape, element.index)
        for _ in range(4):
            order, shape = rng.sample(range(numbers.ndim), numbers.ndim), shape_of(rng, size)
            if rng.random() < 0.5:
                position, numbers = position.permuted(order), numbers.transpose(order)
            else:
                position, numbers = position.reshaped(shape), numbers.reshape(shape)
            axes = tuple(value_of(axis, values) for axis in position.axes)
            assert (numbers[axes] == values[element]).all()
            assert (numbers.ravel()[value_of(position.offset, values)] == values[element]).all()
        kept = numbers.shape[rng.randint(0, numbers.ndim) :]
        narrow = tuple(rng.choice([1, extent]) for extent in kept)
        offsets = np.broadcast_to(np.arange(math.prod(narrow)).reshape(narrow), numbers.shape)
        assert (value_of(position.broadcast_from(narrow).offset, values) == offsets[axes]).all()


def vector_cases(seed):
    """Expressions of a vector's elements, with the lane as the last axis of their values."""
    rng = random.Random(seed)
    for _ in range(120):
        chunk, lane = Var("chunk", 90), lanes.lane_variable(rng.choice([1, 2, 4, 8]))
        values, size = grid(chunk, lane), 90 * lane.extent + 3
        element = Var("element", size)
        place = {element: chunk.index * lane.extent + lane.index + rng.choice([0, 0, 3])}
        made = [index for index, _ in expressions(rng, grid(element), 3)]
        shape = [size, rng.choice([1, 2, 3, 17]), rng.choice([5, 16, 33, 67, 128])]
        made.append(total(a * rng.choice([0, 1, 7]) for a in unflatten(element.index, shape)))
        yield rng, lane, values, [index.substitute(place) for index in made]


@pytest.mark.parametrize("seed", range(2))
def test_masks_of_vectors(seed):
    for rng, lane, values, made in vector_cases(seed):
        picked = rng.sample(made, 2)
        mask = mask_of(*((x - rng.randint(x.low, x.high)) * rng.choice([1, -1]) for x in picked))
        shared, own = lanes.split_mask(mask, lane)
        assert not lanes.varies(lane, *shared)
        assert np.array_equal(holds(shared + own, values), holds(mask, values))
        everywhere = lanes.for_all_lanes(mask, lane)
        assert not lanes.varies(lane, *everywhere)
        assert np.array_equal(holds(everywhere, values)[:, 0], holds(mask, values).all(axis=1))


@pytest.mark.parametrize("seed", range(2))
def test_runs_hold_wherever_they_are_unbroken(seed):
    breakable = 0
    for _, lane, values, made in vector_cases(seed):
        for offset in made:
            if (run := lanes.run_of(offset, lane)) is not None:
                assert not lanes.varies(lane, run.start, *run.unbroken)
                agree = value_of(run.start + lane.index * run.stride - offset, values) == 0
                assert agree[holds(run.unbroken, values)].all(), offset
                breakable += bool(run.unbroken)
    assert breakable > 10
