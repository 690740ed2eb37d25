"""Index expressions: immutable, interned sums of coefficient x atom, with a known range and divisor.

Every constructor simplifies, and equal expressions are the same object, so `is` and `==` compare in constant time.
Division and remainder round towards minus infinity, as in Python.
"""

from __future__ import annotations

import operator
import threading
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property, lru_cache
from math import gcd
from typing import Any, ClassVar, cast
from weakref import ref

_interned: dict[Hashable, ref[Any]] = {}
"""Dead references are purged in batches. A `WeakValueDictionary` would run Python code for each entry."""
_intern_lock = threading.RLock()
_MIN_PURGE_THRESHOLD = _purge_threshold = 1 << 14


def _intern[T](cls: Callable[..., T], *fields: Hashable) -> T:
    global _purge_threshold
    key = cls, fields
    if (reference := _interned.get(key)) is not None and (instance := reference()) is not None:
        return instance  # type: ignore[no-any-return]
    with _intern_lock:
        if (reference := _interned.get(key)) is None or (instance := reference()) is None:
            _interned[key] = ref(instance := cls(*fields))
        if len(_interned) > _purge_threshold:
            for dead_key in [entry_key for entry_key, reference in _interned.items() if reference() is None]:
                del _interned[dead_key]
            _purge_threshold = max(2 * len(_interned), _MIN_PURGE_THRESHOLD)
    return instance


class Atom:
    """An integer between `low` and `high`, inclusive, that is opaque to linear arithmetic."""

    low: int
    high: int
    variables: frozenset[Variable]
    sort_key: int
    """Orders the terms of a sum deterministically across processes."""


class Variable(Atom):
    """An axis, a loop counter, a loaded index or a dynamic size: an integer in [0, extent)."""

    def __init__(self, name: str, extent: int) -> None:
        self.name = name
        self.extent = extent
        self.low, self.high = 0, extent - 1
        self.variables = frozenset([self])
        self.sort_key = zlib.crc32(name.encode())

    def __repr__(self) -> str:
        return self.name


class BinaryAtom(Atom):
    """A nonlinear operator applied to two expressions."""

    SYMBOL: ClassVar[str]
    FUNCTION: ClassVar[Callable[[Any, Any], Any]]

    def __init__(self, left: Index, right: Index) -> None:
        self.left, self.right = left, right
        self.variables = left.variables | right.variables
        self.sort_key = hash((zlib.crc32(self.SYMBOL.encode()), left.sort_key, right.sort_key))
        self.low, self.high = self.compute_bounds()

    def compute_bounds(self) -> tuple[int, int]:
        raise NotImplementedError

    def apply(self, left: Any, right: Any) -> Any:
        """Applies the operator to integers, arrays or expressions."""
        return type(self).FUNCTION(left, right)


class FloorDiv(BinaryAtom):
    SYMBOL = "floordiv"
    FUNCTION = operator.floordiv

    def compute_bounds(self) -> tuple[int, int]:
        return self.left.low // self.right.offset, self.left.high // self.right.offset


class Mod(BinaryAtom):
    SYMBOL = "mod"
    FUNCTION = operator.mod

    def compute_bounds(self) -> tuple[int, int]:
        return 0, self.right.offset - 1

    @cached_property
    def quotient(self) -> Index:
        return self.left // self.right


class Mul(BinaryAtom):
    """A product of two non-constant expressions, as with a dynamic size."""

    SYMBOL = "*"
    FUNCTION = operator.mul

    def compute_bounds(self) -> tuple[int, int]:
        corners = [a * b for a in (self.left.low, self.left.high) for b in (self.right.low, self.right.high)]
        return min(corners), max(corners)


class Xor(BinaryAtom):
    """A bitwise xor, as in a shared memory swizzle."""

    SYMBOL = "xor"
    FUNCTION = operator.xor

    def compute_bounds(self) -> tuple[int, int]:
        span = 1 << max(abs(end).bit_length() for side in (self.left, self.right) for end in (side.low, side.high))
        return 0 if min(self.left.low, self.right.low) >= 0 else -span, span - 1


type Terms = tuple[tuple[Atom, int], ...]

_NO_VARIABLES: frozenset[Variable] = frozenset()


class Index:
    """`offset` plus a sum of coefficient x atom. Its value lies between `low` and `high`, inclusive."""

    def __init__(self, terms: Terms, offset: int) -> None:
        self.terms = terms
        self.offset = offset
        low = high = offset
        variables = _NO_VARIABLES
        for atom, coefficient in terms:
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
            variables = variables | atom.variables if variables else atom.variables
        self.low, self.high = low, high
        self.variables = variables

    @cached_property
    def sort_key(self) -> int:
        return hash((self.offset, *((atom.sort_key, coefficient) for atom, coefficient in self.terms)))

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def divisor(self) -> int:
        """The largest number known to divide every value; 0 for the constant 0."""
        return gcd(self.offset, *(coefficient for _, coefficient in self.terms))

    @property
    def atom(self) -> Atom | None:
        """The atom that is this whole expression, if there is one."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset else None

    @cached_property
    def depth(self) -> int:
        """The nesting depth of binary atoms."""
        binary_atoms = [atom for atom, _ in self.terms if isinstance(atom, BinaryAtom)]
        return max((1 + max(atom.left.depth, atom.right.depth) for atom in binary_atoms), default=0)

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, Index):
            return _intern(Index, self.terms, self.offset + operator.index(other))
        if not other.terms or not self.terms:
            return _intern(Index, self.terms or other.terms, self.offset + other.offset)
        return sum_weighted([(self, 1), (other, 1)])

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: IndexLike) -> Index:
        if isinstance(other, Index) and other.terms:
            return other * self.offset if self.is_constant else _expand_product(self, other)
        factor = other.offset if isinstance(other, Index) else operator.index(other)
        if factor == 0:
            return ZERO
        return _intern(Index, tuple([(atom, c * factor) for atom, c in self.terms]), self.offset * factor)

    __rmul__ = __mul__

    def __floordiv__(self, other: IndexLike) -> Index:
        return _simplify_floordiv(self, _check_positive_constant(other))

    def __mod__(self, other: IndexLike) -> Index:
        return _simplify_mod(self, _check_positive_constant(other))

    def __xor__(self, other: IndexLike) -> Index:
        left, right = sorted((self, as_index(other)), key=lambda side: (side.is_constant, side.sort_key))
        if left.is_constant:
            return as_index(left.offset ^ right.offset)
        return left if right is ZERO else atom_to_index(_intern(Xor, left, right))

    def substitute(self, values: Mapping[Variable, Index], cache: dict[Atom, Index] | None = None) -> Index:
        """Returns this expression with `values` for some variables. Calls with equal `values` may share `cache`."""
        if self.variables.isdisjoint(values):
            return self
        cache = {} if cache is None else cache
        for atom, _ in self.terms:
            if atom in cache:
                continue
            if isinstance(atom, BinaryAtom):
                cache[atom] = atom.apply(atom.left.substitute(values, cache), atom.right.substitute(values, cache))
            else:
                cache[atom] = values.get(atom) or atom_to_index(atom)  # type: ignore[call-overload]
        if single_atom := self.atom:
            return cache[single_atom]
        return sum_weighted([(cache[atom], coefficient) for atom, coefficient in self.terms], self.offset)

    def evaluate(self, values: Mapping[Variable, Any]) -> Any:
        """Returns the value, given integers or integer arrays for the variables."""
        total: Any = self.offset
        for atom, coefficient in self.terms:
            if isinstance(atom, BinaryAtom):
                total = total + atom.apply(atom.left.evaluate(values), atom.right.evaluate(values)) * coefficient
            else:
                total = total + values[cast(Variable, atom)] * coefficient
        return total

    def format_text(self, name: Callable[[Variable], str] = repr) -> str:
        """Returns the IR syntax, largest coefficient first. `name` formats a variable."""
        parts = sorted((-abs(c), c < 0, _format_term(atom, abs(c), name)) for atom, c in self.terms)
        if self.offset or not parts:
            parts.append((0, self.offset < 0, str(abs(self.offset))))
        text = "".join(f" {'-' if negative else '+'} {term}" for _, negative, term in parts)
        return ("-" if parts[0][1] else "") + text[3:]

    def __repr__(self) -> str:
        return self.format_text()


type IndexLike = Index | int

ZERO: Index = _intern(Index, (), 0)


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else _intern(Index, (), operator.index(value))


def make_variable(name: str, extent: int) -> Index:
    """Returns a variable in [0, extent), or the constant 0 if `extent` is at most 1."""
    return atom_to_index(_intern(Variable, name, operator.index(extent))) if extent > 1 else ZERO


def sum_weighted(parts: Iterable[tuple[Index, int]], offset: int = 0, recombine: bool = True) -> Index:
    coefficients: dict[Atom, int] = {}
    for part, weight in parts:
        offset += part.offset * weight
        for atom, coefficient in part.terms:
            coefficients[atom] = coefficients.get(atom, 0) + coefficient * weight
    terms = tuple(sorted([term for term in coefficients.items() if term[1]], key=lambda term: term[0].sort_key))
    total = _intern(Index, terms, offset)
    return _recombine_digits(total) if recombine and len(terms) > 1 else total


def atom_to_index(atom: Atom) -> Index:
    return _intern(Index, ((atom, 1),), 0)


def _check_positive_constant(value: IndexLike) -> int:
    if type(value) is int and value > 0:
        return value
    index = as_index(value)
    if not index.is_constant or index.offset <= 0:
        raise ValueError(f"an index can be divided by a positive constant only, not by {index}")
    return index.offset


@lru_cache(maxsize=1024)
def _simplify_floordiv(index: Index, divisor: int) -> Index:
    quotient, rest = _split_by_divisor(index, divisor)
    if rest.low // divisor == rest.high // divisor:
        return quotient + rest.low // divisor
    if factored := _extract_factor(rest, divisor):
        factor, large, _ = factored
        return quotient + large // (divisor // factor)
    for atom, coefficient in rest.terms:
        if isinstance(atom, FloorDiv) and coefficient == 1:
            inner_divisor = atom.right.offset
            return quotient + (atom.left + (rest - atom_to_index(atom)) * inner_divisor) // (inner_divisor * divisor)
    if isinstance(single_atom := rest.atom, Mod) and single_atom.right.offset % divisor == 0:
        return quotient + single_atom.left // divisor % (single_atom.right.offset // divisor)
    return quotient + atom_to_index(_intern(FloorDiv, rest, as_index(divisor)))


@lru_cache(maxsize=1024)
def _simplify_mod(index: Index, modulus: int) -> Index:
    if index.low // modulus == index.high // modulus:
        return index - index.low // modulus * modulus
    _, rest = _split_by_divisor(index, modulus)
    if rest.low // modulus == rest.high // modulus:
        return rest - rest.low // modulus * modulus
    if factored := _extract_factor(rest, modulus):
        factor, large, small = factored
        return large % (modulus // factor) * factor + small
    for atom, coefficient in rest.terms:
        if isinstance(atom, Mod) and atom.right.offset * coefficient % modulus == 0:
            unwrapped = [(rest, 1), (atom_to_index(atom), -coefficient), (atom.left, coefficient)]
            return sum_weighted(unwrapped, recombine=False) % modulus
    return atom_to_index(_intern(Mod, rest, as_index(modulus)))


def _expand_product(left: Index, right: Index) -> Index:
    parts = [(left, right.offset), (right - right.offset, left.offset)]
    for a, a_coefficient in left.terms:
        for b, b_coefficient in right.terms:
            factors = sorted((atom_to_index(a), atom_to_index(b)), key=lambda factor: factor.sort_key)
            parts.append((atom_to_index(_intern(Mul, *factors)), a_coefficient * b_coefficient))
    return sum_weighted(parts)


def _split_by_divisor(index: Index, divisor: int) -> tuple[Index, Index]:
    """Returns (quotient, rest) such that index = quotient * divisor + rest."""
    quotient = tuple([(atom, c // divisor) for atom, c in index.terms if c % divisor == 0])
    rest = tuple([(atom, c) for atom, c in index.terms if c % divisor])
    return _intern(Index, quotient, index.offset // divisor), _intern(Index, rest, index.offset % divisor)


def _extract_factor(index: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """Returns (factor, large, small): index = factor * large + small, 0 <= small < factor, and factor | divisor."""
    factor = divisor
    for size in sorted((abs(coefficient) for _, coefficient in index.terms), reverse=True):
        if (factor := gcd(factor, size)) == 1:
            break
        large, small = _split_by_divisor(index, factor)
        if (carry := small.low // factor) == small.high // factor:
            return factor, large + carry, small - carry * factor
    return None


def _contains_terms(index: Index, part: Index, weight: int) -> bool:
    return bool(part.terms) and all((atom, c * weight) in index.terms for atom, c in part.terms)


@lru_cache(maxsize=8192)
def _recombine_digits(index: Index) -> Index:
    """Merges mixed-radix digits: x mod m + m * (x floordiv m) is x, also where the upper digit is itself a mod."""
    remainders = [(atom, coefficient) for atom, coefficient in index.terms if isinstance(atom, Mod)]
    for low, weight in remainders:
        modulus = low.right.offset
        if not any(coefficient % (weight * modulus) == 0 for _, coefficient in index.terms):
            continue
        other_terms = [(index, 1), (atom_to_index(low), -weight)]
        if _contains_terms(index, low.quotient, weight * modulus):
            return sum_weighted([*other_terms, (low.quotient, -weight * modulus), (low.left, weight)])
        for high, high_weight in remainders:
            if high_weight == weight * modulus and _contains_terms(high.left, low.quotient, 1):
                merged = (low.left + (high.left - low.quotient) * modulus) % (modulus * high.right.offset)
                if all(atom is not low for atom, _ in merged.terms):
                    return sum_weighted([*other_terms, (atom_to_index(high), -high_weight), (merged, weight)])
    return index


def _format_term(atom: Atom, coefficient: int, name: Callable[[Variable], str]) -> str:
    def format_operand(side: Index) -> str:
        return side.format_text(name) if side.is_constant or side.atom else f"({side.format_text(name)})"

    if isinstance(atom, BinaryAtom):
        text = f"({format_operand(atom.left)} {atom.SYMBOL} {format_operand(atom.right)})"
    else:
        text = name(cast(Variable, atom))
    return text if coefficient == 1 else f"{text} * {coefficient}"
