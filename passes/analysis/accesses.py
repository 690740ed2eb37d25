"""The memory accesses and instruction counts of a fused node, from which a schedule chooses its configuration."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import bytes_of, dtype_of, kind
from gaia.dialects.index import (
    ZERO,
    Access,
    Index,
    Variable,
    count_iterations,
    delinearize,
    extent_of,
    linearize,
    make_variable,
)
from gaia.dialects.operation import get_int, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.target import SECTOR_BYTES
from gaia.passes.analysis.scaled_sum_matching import match_scaled_sum

Axis = SSAValue
Axes = Sequence[Axis]

_INDIRECT_STRIDE_BYTES = 1 << 40
"""The stride assumed along an axis on which a data-dependent index depends."""

_DOMINANT_TRAFFIC_RATIO = 8
"""An access is dominant if the largest one moves at most this many times as many bytes."""

_MAX_VECTOR_WIDTH = 16
"""In elements."""

_EARLY_EXIT_LOOP_WEIGHT = 16
"""How many copies of its body an early-exit loop counts as.

It runs as long as its slowest point, so a thread should take as few points as possible.
"""

_MAX_UNROLLED_ITERATIONS = 64

_MAX_UNROLLED_OPS = 512


@dataclass(frozen=True, eq=False)
class MemoryAccess:
    """A load or store with one index: its address in the flattened tensor, over the variables of the analysis."""

    op: fused.LoadOp | fused.StoreOp
    tensor: SSAValue
    access: Access
    strides: Mapping[Axis, float]
    """The byte stride along each axis that the address depends on; an average where it is not constant."""

    @property
    def address(self) -> Index:
        return self.access.indices[0]

    @property
    def itemsize(self) -> int:
        return dtype_of(self.tensor).itemsize

    @cached_property
    def traffic_bytes(self) -> int:
        """The bytes that it moves if every repeated access hits the cache."""
        return min(bytes_of(self.tensor), self.itemsize * count_iterations(self.strides))

    @property
    def fastest_axis(self) -> Axis | None:
        """The axis with the smallest stride, if that stride is within one memory sector."""
        axis = min(self.strides, key=self.strides.__getitem__, default=None)
        return axis if axis is not None and self.strides[axis] <= SECTOR_BYTES else None


class AccessAnalysis:
    def __init__(self, node: fused.FusedOp) -> None:
        self.node = node
        self.axes_of = node.compute_axis_dependences()
        self.variables: dict[SSAValue, Index] = {}
        self.memory_accesses = [
            self._analyze_access(op) for op in node.body.walk() if isinstance(op, fused.LoadOp | fused.StoreOp)
        ]
        self.stores = [access for access in self.memory_accesses if isinstance(access.op, fused.StoreOp)]
        max_traffic = max((access.traffic_bytes for access in self.memory_accesses), default=0)
        self.dominant_accesses = [
            access
            for access in self.memory_accesses
            if access.strides and access.traffic_bytes * _DOMINANT_TRAFFIC_RATIO >= max_traffic
        ]
        """The accesses whose traffic decides the run time."""
        self.static_instructions, self.dynamic_instructions = _count_instructions(node.body.block)
        """The instructions that one iteration point executes. `static_instructions` counts those in the code."""

    def get_variable(self, value: SSAValue) -> Index:
        if value not in self.variables:
            self.variables[value] = make_variable(f"a{len(self.variables)}", extent_of(value))
        return self.variables[value]

    def get_atom(self, axis: Axis) -> Variable:
        return cast(Variable, self.get_variable(axis).atom)

    def _analyze_access(self, op: fused.LoadOp | fused.StoreOp) -> MemoryAccess:
        tensor = op.source if isinstance(op, fused.LoadOp) else self.node.results[get_int(op.output)]
        access = op.substitute_symbols(self.get_variable)
        address = linearize(access.indices, fused.get_indexed_shape(tensor))
        origin = dict.fromkeys(address.variables, 0)
        origin.update(
            (self.get_atom(symbol), extent_of(symbol) - 1) for symbol in op.symbols if fused.find_dynamic_size(symbol)
        )
        component_bytes = dtype_of(tensor).itemsize / (2 if kind(dtype_of(tensor)) == "c" else 1)
        strides: dict[Axis, float] = {}
        for symbol in (symbol for symbol in op.symbols if self.get_atom(symbol) in origin):
            if symbol.owner is self.node.body.block:
                steps = min(extent_of(symbol) // 2, 16)
                distance = address.evaluate({**origin, self.get_atom(symbol): steps}) - address.evaluate(origin)
                strides[symbol] = max(strides.get(symbol, 0), abs(distance) / steps * component_bytes)
            else:
                strides.update(
                    {axis: _INDIRECT_STRIDE_BYTES for axis in self.node.body.block.args if axis in self.axes_of[symbol]}
                )
        return MemoryAccess(op, tensor, Access((address,), access.guards), strides)

    def find_primary_access(self, candidates: Sequence[MemoryAccess] = ()) -> MemoryAccess | None:
        """Return the access that the thread layout should coalesce. A store wins ties, as caches help it less."""

        def get_priority(access: MemoryAccess) -> tuple[bool, int, bool]:
            return access.fastest_axis is not None, access.traffic_bytes, isinstance(access.op, fused.StoreOp)

        return max(candidates or self.dominant_accesses, key=get_priority, default=None)

    def sort_by_stride(self, axes: Axes, primary: MemoryAccess | None = None) -> list[Axis]:
        """Return `axes` by decreasing stride in `primary`, which defaults to the primary access."""
        strides = reference.strides if (reference := primary or self.find_primary_access()) else {}
        return sorted(axes, key=lambda axis: -strides.get(axis, inf))

    def choose_vector_width(
        self, order: Axes, vector_bytes: int, aligned: bool = True, candidates: Sequence[MemoryAccess] = ()
    ) -> int:
        """Return how many adjacent points of `order` a thread should take to vectorize 3/4 of the traffic."""
        varying = [access for access in candidates or self.dominant_accesses if order and order[-1] in access.strides]
        width = min(
            _MAX_VECTOR_WIDTH, vector_bytes // max((access.itemsize for access in varying), default=vector_bytes)
        )
        total_bytes = sum(access.traffic_bytes for access in varying)
        while width > 1:
            vectorized = (access for access in varying if self._can_vectorize(access, order, width, aligned))
            if 4 * sum(access.traffic_bytes for access in vectorized) >= 3 * total_bytes:
                break
            width //= 2
        return max(width, 1)

    def _can_vectorize(self, reference: MemoryAccess, order: Axes, width: int, aligned: bool) -> bool:
        point_count = count_iterations(order)
        if point_count < width:
            return False
        first = make_variable("vector", point_count // width) * width
        end_lanes = [
            {self.get_atom(axis): index for axis, index in delinearize_axes(first + lane, order).items()}
            for lane in (0, width - 1)
        ]
        unrolled = {self.get_atom(symbol): ZERO for symbol in reference.op.symbols if _is_unrolled_counter(symbol)}
        low, high = (reference.access.substitute(end | unrolled) for end in end_lanes)
        if low.is_unreachable or high.is_unreachable:
            return False
        span = high.indices[0] - low.indices[0]
        size = prod(fused.get_indexed_shape(reference.tensor))
        base = low.indices[0] - low.indices[0].offset
        is_dense = span.is_constant and abs(span.offset) <= 2 * (width - 1)
        return is_dense and (
            not aligned or (base.divisor % width == 0 and (low.guards == high.guards or size % width == 0))
        )


def delinearize_axes(position: Index, order: Axes) -> dict[Axis, Index]:
    """Return the index along each axis of `order` for the row-major `position`."""
    return dict(zip(order, delinearize(position, [extent_of(axis) for axis in order]), strict=True))


def compute_backward_slice(values: Iterable[SSAValue]) -> set[Operation]:
    """Return the ops of a fused body on which `values` depend."""
    ops = set[Operation]()
    worklist = list(values)
    while worklist:
        if isinstance(op := worklist.pop().owner, fused.BODY_OPS) and op not in ops:
            ops.update(op.walk())
            worklist += get_used_values(op)
    return ops


def _count_instructions(block: Block) -> tuple[int, int]:
    """Return the static and dynamic instruction counts of `block` for one iteration point."""
    static_count = dynamic_count = 0
    rare_ops = {
        value.owner for op in block.ops if (scaled_sum := match_scaled_sum(op)) for value in scaled_sum.overhead_values
    }
    for op in block.ops:
        if isinstance(op, fused.LoopOp):
            body_static, body_dynamic = _count_instructions(op.body.block)
            copy_count = op.extent if should_unroll(op) else _EARLY_EXIT_LOOP_WEIGHT if op.settles else 1
            static_count = static_count + body_static * copy_count
            dynamic_count = dynamic_count + body_dynamic * op.extent
        elif not isinstance(op, fused.LiteralOp | fused.WithinOp) and op not in rare_ops:
            cost = op.scalar_operator.instruction_count if isinstance(op, fused.ApplyOp) else 1
            static_count = static_count + cost
            dynamic_count = dynamic_count + cost
    return static_count, dynamic_count


def _is_unrolled_counter(value: SSAValue) -> bool:
    return (
        isinstance(value.owner, Block)
        and isinstance(loop := value.owner.parent_op(), fused.LoopOp)
        and should_unroll(loop)
    )


def should_unroll(loop: fused.LoopOp) -> bool:
    """Whether to unroll `loop`, so that its loads are issued together and can be vectorized."""
    iteration_count = loop.extent
    op_count = 0
    for op in loop.body.walk():
        op_count += 1
        iteration_count *= op.extent if isinstance(op, fused.LoopOp) else 1
    return iteration_count <= _MAX_UNROLLED_ITERATIONS and iteration_count * op_count <= _MAX_UNROLLED_OPS
