"""Expresses an attention mask as linear guards on query and key indices, so that whole tiles can be skipped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from math import inf, isfinite
from typing import Any, cast

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects.builder import get_constant
from gaia.dialects.elements import BOOL, I32, I64, U64, Array, dtype_of, get_value_range, kind
from gaia.dialects.index import Guard, Index, Variable, as_index, less_than, make_variable
from gaia.dialects.operation import AccessOp
from gaia.dialects.opnode import SPARSE_SOFTMAX, fused
from gaia.dialects.opnode.matching import match_apply, match_constant, strip_rounding
from gaia.dialects.scalars import Scalar
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.scheduling.common.kernel_builder import TileBody
from gaia.passes.scheduling.common.retry import Retry

type LinearForm = tuple[int, int, Any]
"""A guard, as the coefficient of the query index, that of the key index, and the remaining terms."""

MAX_RUNTIME_BOUND = 1 << 28
"""A run-time bound is clamped to this size. The rest of its comparison is smaller, so the answer does not change."""

_COMPARISON_FORMS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
"""For each comparison, the `(sign, minimum)` such that it holds where `sign * (left - right) >= minimum`."""


def _find_mask_conditions(score: SSAValue, is_sparse: bool) -> Iterator[tuple[SSAValue, bool]]:
    """Yields conditions, each with the truth value that it must have for `score` to be above minus infinity.

    Minus infinity plus a term that may be NaN or infinity is masked only in a softmax that `is_sparse`.
    """
    pending = [score]
    seen: set[SSAValue] = set()
    while pending:
        if (value := strip_rounding(pending.pop())[0]) in seen:
            continue
        seen.add(value)
        if operands := match_apply(value, "select"):
            for unmasked in (side for side in (1, 2) if match_constant(operands[3 - side]) == -inf):
                yield from _split_conjunction(operands[0], unmasked == 1)
                pending.append(operands[unmasked])
        elif operands := match_apply(value, "mul", "div", "coarse_div"):
            orders = (operands, operands[::-1]) if match_apply(value, "mul") else (operands,)
            pending += [x for x, factor in orders if 0 < (match_constant(factor) or 0) < inf]
        elif operands := match_apply(value, "add", "sub"):
            orders = (operands, operands[::-1]) if match_apply(value, "add") else (operands,)
            pending += [x for x, term in orders if is_sparse or _is_finite_constant(term)]


def _is_finite_constant(value: SSAValue) -> bool:
    return (constant := match_constant(value)) is not None and isfinite(constant)


def _split_conjunction(condition: SSAValue, truth: bool) -> Iterator[tuple[SSAValue, bool]]:
    pending = [(condition, truth)]
    while pending:
        condition, truth = pending.pop()
        if operands := match_apply(condition, "and" if truth else "or"):
            pending += [(operand, truth) for operand in operands]
        elif operands := match_apply(condition, "not"):
            pending.append((operands[0], not truth))
        else:
            yield condition, truth


def _compute_tile_bounds(
    forms: Iterable[LinearForm], query_range: Sequence[Any], keys_per_tile: int
) -> tuple[list[Any], list[Any]]:
    """Returns lower and upper bounds on the key tiles in which a query of the closed `query_range` meets each guard."""
    lower_bounds = []
    upper_bounds = []
    for query_factor, key_factor, rest in forms:
        maximum = query_range[query_factor > 0] * query_factor + rest
        if key_factor > 0:
            lower_bounds.append(-(maximum // key_factor) // keys_per_tile)
        elif key_factor < 0:
            upper_bounds.append(maximum // -key_factor // keys_per_tile)
    return lower_bounds, upper_bounds


class AttentionMask:
    """Guards that are linear in the query and the key. A score is minus infinity where one of them fails."""

    def __init__(self, attention: AttentionProblem) -> None:
        self.accesses = accesses = attention.accesses
        self.query_axis = attention.query_axis
        self.tile_axes = {attention.query_axis, attention.key_axis}
        self.query_variable = accesses.get_atom(attention.query_axis)
        self.key_variable = accesses.get_atom(attention.key_axis)
        self.key_index = accesses.get_variable(attention.key_axis)
        self.runtime_bounds: dict[SSAValue, Index] = {}
        """Run-time integers that are uniform across a tile, each as an index biased by `MAX_RUNTIME_BOUND`."""
        self.guards: list[Guard] = []
        self.assumed_conditions: dict[SSAValue, bool] = {}
        """The conditions that the guards replace."""
        self._linear_indices: dict[SSAValue, Index | None] = {}
        for op in accesses.node.body.block.ops:
            if len(op.results) == 1 and kind(dtype_of(op.results[0])) in "iu":
                self._linear_indices[op.results[0]] = self._convert_to_index(op.results[0])
        self.is_sparse = SPARSE_SOFTMAX in accesses.node.attributes
        can_retry = not any(store.combiner for store in accesses.node.iter_stores())
        for condition, truth in _find_mask_conditions(attention.score, self.is_sparse):
            guards = self._convert_to_guards(condition, truth)
            if guards and all(self._is_usable(guard) and (can_retry or self.is_exact(guard)) for guard in guards):
                self.guards += guards
                self.assumed_conditions[condition] = truth

    def is_exact(self, guard: Guard) -> bool:
        """Whether the keys that fail `guard` can be skipped whatever v holds. Elsewhere, 0 x NaN is NaN."""
        last_keys = (index for value, index in self.accesses.variables.items() if fused.find_dynamic_size(value))
        return self.is_sparse or any(guard is last_key - self.key_index for last_key in last_keys)

    def needs_retry(self, queries_per_tile: int, keys_per_tile: int) -> bool:
        """Whether a query tile may skip a key tile in which a NaN or an infinity would affect the result."""
        tile_count = self.key_variable.high // keys_per_tile + 1
        guards = [guard for guard in self.guards if not self.is_exact(guard)]
        if all(guard.variables <= {self.query_variable, self.key_variable} for guard in guards):
            return bool(self.count_key_tiles(queries_per_tile, keys_per_tile).min() < tile_count) and bool(guards)
        return tile_count > 1

    def get_coefficients(self, guard: Guard) -> tuple[int, int]:
        """Returns the coefficients of the query index and the key index in `guard`."""
        terms = dict(guard.terms)
        return terms.get(self.query_variable, 0), terms.get(self.key_variable, 0)

    def count_key_tiles(self, queries_per_tile: int, keys_per_tile: int) -> Array:
        """Returns how many key tiles each query tile visits, by the guards that depend on nothing else."""
        first_queries = np.arange(0, self.query_variable.extent, queries_per_tile)
        tile_count = self.key_variable.high // keys_per_tile + 1
        forms = [
            (*self.get_coefficients(guard), guard.offset)
            for guard in self.guards
            if guard.variables <= {self.query_variable, self.key_variable}
        ]
        query_range = (first_queries, first_queries + queries_per_tile - 1)
        lower_bounds, upper_bounds = _compute_tile_bounds(forms, query_range, keys_per_tile)
        first = reduce(np.maximum, lower_bounds, np.zeros_like(first_queries))
        last = reduce(np.minimum, upper_bounds, np.full_like(first_queries, tile_count - 1))
        return np.asarray(np.maximum(last - first + 1, 1))

    def _substitute_symbols(self, op: AccessOp, index: Index) -> Index:
        values = {variable: self.accesses.get_variable(symbol) for variable, symbol in op.get_bindings()}
        return index.substitute(values)

    def _convert_to_index(self, value: SSAValue) -> Index | None:
        """Returns the integer `value` as an index expression, or None if it is not one or may wrap around."""
        index = None
        dtype = dtype_of(value)
        operands = match_apply(value, "add", "sub", "mul", "neg", "cast")
        operand_indices = [self._linear_indices.get(operand) for operand in operands]
        if (literal := get_constant(value)) is not None:
            index = as_index(int(literal))
        elif isinstance(op := value.owner, fused.IndexOp):
            index = self._substitute_symbols(op, op.access.data.indices[0])
        elif self.tile_axes.isdisjoint(self.accesses.axes_of[value]) and dtype != U64:
            biased_bound = make_variable(f"bound{len(self.runtime_bounds)}", 2 * MAX_RUNTIME_BOUND + 1)
            return self.runtime_bounds.setdefault(value, biased_bound) - MAX_RUNTIME_BOUND
        elif operand_indices and None not in operand_indices:
            x = cast(Index, operand_indices[0])
            y = cast(Index, operand_indices[-1])
            results = {"add": x + y, "sub": x - y, "mul": x * y, "neg": -x, "cast": x}
            index = results[cast(fused.ApplyOp, op).operator.data]
            if self._extract_runtime_terms(index).terms and dtype != I64:
                return None
        low, high = get_value_range(dtype)
        return index if index is not None and low <= index.low and index.high <= high else None

    def _extract_runtime_terms(self, index: Index) -> Index:
        atoms = {bound.atom for bound in self.runtime_bounds.values()}
        zeros = {variable: as_index(MAX_RUNTIME_BOUND) for variable in index.variables if variable in atoms}
        return index - index.substitute(zeros)

    def _convert_to_guards(self, condition: SSAValue, truth: bool) -> list[Guard]:
        if isinstance(op := condition.owner, fused.HoldsOp):
            guards = [self._substitute_symbols(op, guard) for guard in op.access.data.guards]
            return guards if truth else [-1 - guard for guard in guards if len(guards) == 1]
        if not (operands := match_apply(condition, *_COMPARISON_FORMS)):
            return []
        sign, minimum = _COMPARISON_FORMS[cast(fused.ApplyOp, op).operator.data]
        sign, minimum = (sign, minimum) if truth else (-sign, 1 - minimum)
        larger, smaller = (self._linear_indices.get(operand) for operand in operands[::sign])
        if smaller is None and (inner := match_apply(operands[::sign][1], "abs")) and dtype_of(inner[0]) == I64:
            distance = self._linear_indices.get(inner[0])
            return [larger - distance * side - minimum for side in (1, -1)] if larger and distance else []
        return [larger - smaller - minimum] if larger and smaller else []

    def _is_usable(self, guard: Guard) -> bool:
        """Whether `guard` is linear in the query and the key, with at most one run-time bound, which may be clamped."""
        runtime_part = self._extract_runtime_terms(guard)
        static_part = guard - runtime_part
        symbols = {index.atom: value for value, index in self.accesses.variables.items()}
        varying = {atom for atom, value in symbols.items() if self.tile_axes & self.accesses.axes_of[value]}
        is_linear = all(
            atom in (self.query_variable, self.key_variable) or varying.isdisjoint(atom.variables)
            for atom, _ in guard.terms
        )
        has_simple_bound = not runtime_part.terms or (
            len(runtime_part.terms) == 1 and runtime_part.high == MAX_RUNTIME_BOUND == -runtime_part.low
        )
        is_small = static_part.low > -MAX_RUNTIME_BOUND and static_part.high < MAX_RUNTIME_BOUND
        return is_linear and has_simple_bound and is_small


class TileMask:
    """The mask of one query tile. `body` has the indices of the batch axes."""

    def __init__(
        self, mask: AttentionMask, body: TileBody, first_query: Index, queries_per_tile: int, keys_per_tile: int
    ) -> None:
        self.mask = mask
        self.builder = body.builder
        self.keys_per_tile = keys_per_tile
        self.retry = body.kernel.retry
        self.query_stop = body.kernel.valid_region.find_upper_bound(mask.query_axis) if self.retry else None
        self.tile_count = mask.key_variable.high // keys_per_tile + 1
        self.query_range = first_query, first_query + queries_per_tile - 1
        uniform_variables = {variable for guard in mask.guards for variable in guard.variables}
        uniform_variables -= {mask.query_variable, mask.key_variable}
        values: dict[Variable, Index] = {}
        for value, index in (*mask.accesses.variables.items(), *mask.runtime_bounds.items()):
            if index.atom not in uniform_variables:
                continue
            if index is mask.runtime_bounds.get(value):
                bound = body.get_scalar(value).cast(I64)
                clamped = bound.apply("max", -MAX_RUNTIME_BOUND).apply("min", MAX_RUNTIME_BOUND)
                values[index.atom] = self.builder.clamp_index(clamped + MAX_RUNTIME_BOUND, 2 * MAX_RUNTIME_BOUND + 1)
            else:
                values[index.atom] = cast(Index, body.get_scalar(value))
        values[mask.query_variable] = values[mask.key_variable] = as_index(0)
        self.forms = [(*mask.get_coefficients(guard), guard.substitute(values)) for guard in mask.guards]
        """One for each guard, and a last one for the end of the keys."""
        self.forms.append((0, -1, as_index(mask.key_variable.high)))
        self.assumed_conditions = {
            condition: self.builder.emit_literal(truth, BOOL) for condition, truth in mask.assumed_conditions.items()
        }

    def make_guards(self, query: Index, key: Index) -> list[Guard]:
        return [query * query_factor + key * key_factor + rest for query_factor, key_factor, rest in self.forms]

    def is_unmasked(self, first_key: Index) -> Scalar:
        key_range = first_key, first_key + self.keys_per_tile - 1
        return self.builder.emit_predicate(
            self.query_range[query_factor < 0] * query_factor + key_range[key_factor < 0] * key_factor + rest
            for query_factor, key_factor, rest in self.forms
        )

    def compute_key_tile_range(self) -> tuple[Index, Index]:
        """Returns the first key tile that may hold an unmasked score, and how many follow. There is always a first."""
        first, last = self._compute_range(self.forms, self.query_range)
        if self.retry:
            first, last = self._widen_range(first, last, self.retry)
        return self.builder.clamp_index(first, self.tile_count), self.builder.clamp_index(last - first, self.tile_count)

    def _compute_range(self, forms: Iterable[LinearForm], query_range: Sequence[Index]) -> tuple[Scalar, Scalar]:
        """Returns the first and last key tile in which a query of `query_range` meets each of `forms`."""
        builder = self.builder
        first = builder.emit_literal(0, I32)
        last = builder.emit_literal(self.tile_count - 1, I32)
        lower_bounds, upper_bounds = _compute_tile_bounds(forms, query_range, self.keys_per_tile)
        for bound in lower_bounds:
            if bound.high > 0:
                first = first.apply("max", builder.emit_index(bound, I32))
        for bound in upper_bounds:
            if bound.low < self.tile_count - 1:
                last = last.apply("min", builder.emit_index(bound, I32))
        return first, last

    def _widen_range(self, first: Scalar, last: Scalar, retry: Retry) -> tuple[Scalar, Scalar]:
        """Widens a range so that the first attempt reads each key in some query tile, and the retry in all of them.

        A query tile's range extends to where that of the next one starts, as it does anyway under a causal mask.
        """
        exact_forms = [
            form for form, guard in zip(self.forms, self.mask.guards, strict=False) if self.mask.is_exact(guard)
        ]
        _, end = self._compute_range(exact_forms, self.query_range)
        first_query, last_query = self.query_range
        next_queries = last_query + 1, 2 * last_query + 1 - first_query
        next_first, _ = self._compute_range(self.forms, next_queries)
        has_previous = self.builder.emit_predicate([first_query - 1]) & retry.is_first_attempt
        query_stop = self.query_stop or self.mask.query_variable.extent
        has_next = self.builder.emit_predicate([less_than(last_query + 1, query_stop)]) & retry.is_first_attempt
        widened_last = last.apply("max", next_first - 1).apply("min", end)
        return has_previous.select(first.apply("min", end), 0), has_next.select(widened_last, end)
