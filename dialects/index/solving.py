"""Analyses of index expressions as functions: injectivity, inverses and ranges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from math import prod

from gaia.dialects.index.expression import (
    BinaryAtom,
    FloorDiv,
    Index,
    Mod,
    Variable,
    as_index,
    atom_to_index,
    make_variable,
)
from gaia.dialects.index.shapes import Guard, at_least, less_than
from gaia.dialects.rounding import ceil_divide


def count_assignments(variables: Iterable[Variable]) -> int:
    """Returns the number of value combinations of `variables`."""
    return prod(variable.extent for variable in variables)


def variable_to_index(variable: Variable) -> Index:
    return make_variable(variable.name, variable.extent)


def iter_linear_parts(index: Index) -> Iterator[Index]:
    """Yields `index`, and every sum inside its binary atoms."""
    yield index
    for atom, _ in index.terms:
        if isinstance(atom, BinaryAtom):
            yield from iter_linear_parts(atom.left)
            yield from iter_linear_parts(atom.right)


def get_mixed_radix_terms(index: Index) -> list[tuple[Variable, int]] | None:
    """Returns the terms, largest first, if they form a mixed-radix number, so `index` is injective. Else None."""
    terms: list[tuple[Variable, int]] = []
    inner_span = 0
    for atom, coefficient in sorted(index.terms, key=lambda term: abs(term[1])):
        if not isinstance(atom, Variable) or abs(coefficient) <= inner_span:
            return None
        inner_span += abs(coefficient) * atom.high
        terms.append((atom, coefficient))
    return terms[::-1]


def invert_index(index: Index, value: Index) -> tuple[dict[Variable, Index], list[Guard]] | None:
    """Solves `index == value` for its variables, and returns them with the guards under which a solution exists.

    Returns None unless `index` is a mixed-radix number.
    """
    if (terms := get_mixed_radix_terms(index)) is None:
        return None
    rest = value - index.low
    solution: dict[Variable, Index] = {}
    guards = [at_least(rest, 0)]
    for variable, coefficient in terms:
        digit, rest = rest // abs(coefficient), rest % abs(coefficient)
        solution[variable] = digit if coefficient > 0 else variable.high - digit
        guards.append(less_than(digit, variable.extent))
    return solution, [guard for guard in (*guards, less_than(rest, 1)) if guard.low < 0]


def is_contiguous(index: Index) -> bool:
    """Returns whether `index` provably takes every value from `low` to `high`."""
    if sum(len(atom.variables) for atom, _ in index.terms) != len(index.variables):
        return False
    inner_span = 0
    for atom, coefficient in sorted(index.terms, key=lambda term: abs(term[1])):
        if isinstance(atom, BinaryAtom):
            wraps = isinstance(atom, Mod) and atom.left.high - atom.left.low >= atom.high
            if not ((wraps or isinstance(atom, FloorDiv)) and is_contiguous(atom.left)):
                return False
        if abs(coefficient) > inner_span + 1:
            return False
        inner_span += abs(coefficient) * (atom.high - atom.low)
    return True


def compute_interval(index: Index, free: Set[Variable]) -> tuple[Index, int]:
    """Returns (least, width) such that `least <= index <= least + width` for all values of the `free` variables."""
    least = as_index(index.offset)
    width = 0
    for atom, coefficient in index.terms:
        low, span = as_index(atom.low), atom.high - atom.low
        if free.isdisjoint(atom.variables):
            low, span = atom_to_index(atom), 0
        elif isinstance(atom, FloorDiv | Mod):
            start, inner_span = compute_interval(atom.left, free)
            divisor = atom.right.offset
            if isinstance(atom, FloorDiv):
                low, span = start // divisor, ceil_divide(inner_span, divisor)
            elif inner_span < divisor:  # Where the remainder wraps, this is negative.
                low, span = (start + inner_span) % divisor - inner_span, atom.high + inner_span
        least += (low if coefficient > 0 else low + span) * coefficient
        width += abs(coefficient) * span
    return least, width
