"""The index algebra against brute force: each expression is also computed on arrays, at every point."""

import random

import numpy as np
import pytest

from gaia.dialects.index import Access, as_index, delinearize, linearize, make_variable, reshape_indices
from gaia.dialects.index.solving import get_mixed_radix_terms, invert_index, is_contiguous

EXTENTS = {"i": 12, "j": 8, "k": 5}
AXES = [make_variable(name, extent) for name, extent in EXTENTS.items()]
GRID = dict(zip((axis.atom for axis in AXES), np.indices(EXTENTS.values()), strict=True))
SEEDS = range(10)


def values_of(index, grid=GRID):
    return np.broadcast_to(index.evaluate(grid), tuple(EXTENTS.values()))


def expression(choose, depth):
    """A random expression, and its values computed without the algebra."""
    if depth == 0:
        axis = choose.choice(AXES)
        return axis, GRID[axis.atom]
    index, values = expression(choose, depth - 1)
    number = choose.choice([2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 24])
    match choose.randrange(9):
        case 0:
            return index // number, values // number
        case 1:
            return index % number, values % number
        case 2:
            offset = choose.randint(-20, 20)
            return index + offset, values + offset
        case 3:
            size = choose.choice([2, 3, 4])
            return index // number % size * number + index % number, values // number % size * number + values % number
        case 4:
            weight = choose.choice([number, 2 * number, -number])
            return index // number * weight + index % number, values // number * weight + values % number
    other, others = expression(choose, choose.randrange(depth))
    match choose.randrange(10):
        case 0:
            return index * other, values * others
        case 1:
            return index ^ other, values ^ others
        case 2 | 3:
            return other - index * number, others - values * number
    return index * number + other, values * number + others


@pytest.mark.parametrize("seed", SEEDS)
def test_values_bounds_and_divisors(seed):
    choose = random.Random(seed)
    for _ in range(400):
        index, values = expression(choose, choose.randint(1, 6))
        assert (values_of(index) == values).all(), index
        assert index.low <= values.min() and values.max() <= index.high, index
        assert not (values % index.divisor if index.divisor else values).any(), index
        if is_contiguous(index):
            assert len(np.unique(values)) == index.high - index.low + 1, index


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution(seed):
    choose = random.Random(seed)
    for _ in range(100):
        index, _ = expression(choose, 4)
        inner = {axis.atom: expression(choose, 2)[0] % axis.atom.extent for axis in AXES}
        expected = values_of(index, {atom: values_of(each) for atom, each in inner.items()})
        assert (values_of(index.substitute(inner)) == expected).all(), (index, inner)


@pytest.mark.parametrize("seed", SEEDS)
def test_simplified_guards_hold_at_the_same_points(seed):
    choose = random.Random(seed)
    for _ in range(200):
        index, values = expression(choose, choose.randint(0, 3))
        bounds = [(choose.choice([-2, -1, 1, 3]), choose.randint(index.low, index.high)) for _ in range(3)]
        guards = [(index - bound) * sign - choose.randrange(2) for sign, bound in bounds]
        expected, found = (
            np.all([values == values, *(values_of(guard) >= 0 for guard in each)], axis=0)
            for each in (guards, Access.of((), guards).guards)
        )
        assert (found == expected).all(), guards


@pytest.mark.parametrize("seed", SEEDS)
def test_solve_finds_exactly_the_points_that_reach_a_value(seed):
    choose = random.Random(seed)
    for _ in range(50):
        index, reach = as_index(choose.randrange(9)), 0
        for axis in choose.sample(AXES, choose.randint(1, 3)):
            step = reach + choose.choice([1, 1, 2, 7])
            index, reach = index + axis * step * choose.choice([1, 1, -1]), reach + step * axis.high
        assert get_mixed_radix_terms(index) is not None
        target = make_variable("t", reach + 11)
        point, guards = invert_index(index, target + index.low - 5)
        steps = {target.atom: np.arange(reach + 11)}
        wanted = steps[target.atom] + index.low - 5
        holds = np.all([guard.evaluate(steps) >= 0 for guard in guards], axis=0)
        assert (holds == np.isin(wanted, values_of(index))).all(), index
        assert (index.evaluate({atom: each.evaluate(steps) for atom, each in point.items()}) == wanted)[holds].all()


def test_solve_refuses_an_index_whose_points_collide():
    i, j, _ = AXES
    assert invert_index(i * 4 + j, as_index(5)) is None
    assert invert_index(i // 2, as_index(1)) is None


@pytest.mark.parametrize("shape", [(480,), (6, 80), (12, 40), (4, 3, 8, 5), (5, 1, 96), (2, 2, 2, 60), (96, 5)])
def test_reshapes_match_numpy_and_keep_the_address_linear(shape):
    own = tuple(EXTENTS.values())
    indices = reshape_indices(AXES, own, shape)
    numbered = np.arange(480)
    assert (numbered.reshape(shape)[tuple(map(values_of, indices))] == numbered.reshape(own)).all()
    assert linearize(indices, shape) is linearize(AXES, own)
    flat = make_variable("n", 480)
    assert linearize(reshape_indices(delinearize(flat, own), own, shape), shape) is flat
