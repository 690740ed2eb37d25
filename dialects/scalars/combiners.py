"""Combiners: the associative operators on partial results that reductions, scans and scatters name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import ClassVar

import numpy as np

from gaia.dialects.elements import BOOL, DType, get_value_range, kind
from gaia.dialects.errors import require
from gaia.dialects.scalars.operators import OPERATORS
from gaia.dialects.scalars.symbolic import Complex, Scalar, flatten_complex

State = Sequence[Scalar]


@dataclass(frozen=True)
class Combiner:
    """Combines two states of `width` values. A complex first value is split in two, which makes a state longer."""

    name: str
    operator: str
    """The binary operator on the first value."""
    get_initial_value: Callable[[DType], float]
    """The first value of the identity, for a real type."""
    width: int = 1
    """With 2, the second value is the index of the first, and ties go to the lower index."""
    is_commutative: ClassVar[bool] = True

    def check_dtypes(self, dtypes: Sequence[DType]) -> None:
        require(len(dtypes) in (self.width, self.width + 1), f"{self.name} cannot combine {len(dtypes)} values")
        OPERATORS[self.operator].infer_result_dtype([dtypes[0], dtypes[len(dtypes) - self.width]])
        if len(dtypes) > self.width:
            is_complex = kind(dtypes[0]) == "f" and "c" in OPERATORS[self.operator].implementations
            require(is_complex, f"{self.name} cannot combine a complex value with {dtypes[0]} parts")
        require(
            self.width == 1 or kind(dtypes[-1]) == "i",
            f"the position of {self.name} must be a signed integer",
            dtype=dtypes[-1],
        )

    def get_identity(self, dtypes: Sequence[DType]) -> list[float]:
        first = self.get_initial_value(dtypes[0])
        imaginary = [first if np.isinf(first) else 0] if len(dtypes) > self.width else []
        return [first, *imaginary, *([get_value_range(dtypes[-1])[1]] if self.width == 2 else [])]

    def combine_states(self, earlier: State, later: State) -> list[Scalar]:
        a, b = (state[0] if len(state) == self.width else Complex(*state[:2]) for state in (earlier, later))
        if self.width == 1:
            return flatten_complex([a.apply(self.operator, b)])
        keeps_earlier = self.is_preferred_or_equal(a, b) & (
            (earlier[-1] < later[-1]) | ~self.is_preferred_or_equal(b, a)
        )
        return [keeps_earlier.select(x, y) for x, y in zip(earlier, later, strict=True)]

    def is_preferred_or_equal(self, a: Scalar, b: Scalar) -> Scalar:
        """Returns whether argmax or argmin may choose `a` over `b`. NaN is preferred to every number."""
        is_ordered = a >= b if self.operator == "max" else a <= b
        return is_ordered | a.ne(a) if kind(a.dtype) in "fc" else is_ordered


def _get_lowest(dtype: DType) -> float:
    return get_value_range(dtype)[0]


def _get_highest(dtype: DType) -> float:
    return get_value_range(dtype)[1]


def _get_all_ones(dtype: DType) -> float:
    return -1 if kind(dtype) == "i" and dtype != BOOL else _get_highest(dtype)


COMBINERS = {
    combiner.name: combiner
    for combiner in (
        # -0.0 is the identity of a float sum, since 0.0 + -0.0 is 0.0.
        Combiner("sum", "add", lambda dtype: -0.0 if kind(dtype) == "f" else 0),
        Combiner("prod", "mul", lambda _: 1),
        Combiner("max", "max", _get_lowest),
        Combiner("min", "min", _get_highest),
        Combiner("fmax", "fmax", lambda dtype: np.nan if kind(dtype) == "f" else _get_lowest(dtype)),
        Combiner("fmin", "fmin", lambda dtype: np.nan if kind(dtype) == "f" else _get_highest(dtype)),
        Combiner("and", "and", _get_all_ones),
        Combiner("or", "or", lambda _: 0),
        Combiner("xor", "xor", lambda _: 0),
        Combiner("logaddexp", "logaddexp", _get_lowest),
        Combiner("argmax", "max", _get_lowest, width=2),
        Combiner("argmin", "min", _get_highest, width=2),
    )
}


class _PairCombiner(Combiner):
    """A state of two real values of one type."""

    def check_dtypes(self, dtypes: Sequence[DType]) -> None:
        require(len(dtypes) == 2, f"{self.name} cannot combine {len(dtypes)} values")
        OPERATORS[self.operator].infer_result_dtype(dtypes)

    def get_identity(self, dtypes: Sequence[DType]) -> list[float]:
        return [self.get_initial_value(dtypes[0]), COMBINERS["sum"].get_initial_value(dtypes[1])]


class _AffineCombiner(_PairCombiner):
    """Composes affine maps, in order. The state (a, b) is the map from h to a * h + b."""

    is_commutative = False

    def combine_states(self, earlier: State, later: State) -> list[Scalar]:
        return [earlier[0] * later[0], earlier[1].apply("fma", later[0], later[1])]


class _SoftmaxCombiner(_PairCombiner):
    """Online softmax. The state (m, s) represents s * exp(m), where m is the running max, so s never overflows."""

    def combine_states(self, earlier: State, later: State) -> list[Scalar]:
        max_a, sum_a = earlier
        max_b, sum_b = later
        scale = max_a.eq(max_b).select(1, (-abs(max_a - max_b)).apply("exp"))
        new_max = max_a.apply("max", max_b)
        is_a_larger = max_a >= max_b
        return [new_max, is_a_larger.select(sum_a, sum_b) + is_a_larger.select(sum_b, sum_a) * scale]


class _NormalProduct(Combiner):
    """A float product that is NaN if any partial product is 0 or subnormal. So a finite result is accurate."""

    def check_dtypes(self, dtypes: Sequence[DType]) -> None:
        super().check_dtypes(dtypes)
        require(kind(dtypes[0]) == "f", f"{self.name} combines floats, not {dtypes[0]}")

    def combine_states(self, earlier: State, later: State) -> list[Scalar]:
        parts = super().combine_states(earlier, later)
        is_normal = reduce(or_, (abs(part) >= float(np.finfo(part.dtype).smallest_normal) for part in parts))
        return [is_normal.select(part, np.nan) for part in parts]


REDUCTION_COMBINERS = COMBINERS | {
    "normal_prod": _NormalProduct("normal_prod", "mul", lambda _: 1),
    "affine": _AffineCombiner("affine", "mul", lambda _: 1, width=2),
    "softmax": _SoftmaxCombiner("softmax", "logaddexp", _get_lowest, width=2),
}
"""The combiners of `opnode` and `domain`. Passes introduce the additional ones by recognizing idioms."""


def compute_rounding_error(x: Scalar, y: Scalar) -> Scalar:
    """Returns the exact rounding error of `x + y`, by Knuth's two-sum."""
    total = x + y
    rounded_y = total - x
    return (x - (total - rounded_y)) + (y - rounded_y)


def add_rounding_error(total: Scalar, error: Scalar) -> Scalar:
    """Skips an `error` of NaN, which an infinite `total` has, and of 0, which could change the sign of a zero."""
    return (abs(error) > 0).select(total + error, total)
