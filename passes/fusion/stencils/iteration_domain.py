"""Evaluates maps of about the same shape over one iteration domain, where a load of a neighbor becomes a shift."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import cast

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.elements import DType, Shape, dtype_of, kind, shape_of
from gaia.dialects.index import Access, Guard, Index, Variable, as_index, in_bounds_guards
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import BodyEmitter
from gaia.dialects.opnode.fused import get_register_dtype
from gaia.dialects.scalars import Scalar
from gaia.passes.fusion.folding_builder import FoldingBuilder
from gaia.passes.fusion.member import FusionMember

MAX_STENCIL_RADIUS = 8
"""The largest offset of a neighbor along any axis."""

_MAX_EVALUATIONS = 256
"""The most views and boundary updates that are inlined into one map."""

_MAX_INLINE_DEPTH = 24

_MAX_BOUNDARY_FRACTION = 0.25
"""The largest part of an axis that counts as a boundary."""


class NonLocalAccessError(Exception):
    """A map loads a value of the chain at a point that is not a neighbor of its own."""


def is_interior_shape(shape: Shape, domain_shape: Shape) -> bool:
    """Whether `shape` is `domain_shape` less a boundary of at most a quarter of each axis."""
    return len(shape) == len(domain_shape) and all(
        0 <= extent - size <= _MAX_BOUNDARY_FRACTION * extent for extent, size in zip(domain_shape, shape, strict=True)
    )


class StencilNodeBuilder(FoldingBuilder):
    """Takes a fixed boundary from the previous step, so that the input need not stay live through every step."""

    def __init__(self, location: LocationAttr) -> None:
        super().__init__(location)
        self._boundary_selects: dict[tuple[SSAValue, SSAValue], Scalar] = {}

    def apply(self, operator: str, operands: Sequence[Scalar], to: DType | None = None) -> Scalar:
        if operator != "select" or not isinstance(to_ssa(operands[2]).owner, fused.LoadOp):
            return super().apply(operator, operands, to)
        is_interior, interior, boundary = operands
        key = to_ssa(is_interior), to_ssa(boundary)
        self._boundary_selects[key] = super().apply(
            operator, [is_interior, interior, self._boundary_selects.get(key, boundary)]
        )
        return self._boundary_selects[key]


class StencilMemberEmitter(BodyEmitter[FoldingBuilder]):
    def __init__(self, domain: StencilDomain, member: FusionMember, point: Access) -> None:
        super().__init__(domain.builder, dict(zip(member.arguments, point.indices, strict=True)), point.guards)
        self.domain = domain

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        return self.domain.emit_load(op.source, access, self.guards)

    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        raise AssertionError("a stencil member is emitted for its values, not its stores")

    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        raise AssertionError("a map has no reduction axes")


class StencilDomain:
    """Builds a node with shifts. A smaller tensor is centered in the domain, with undefined values around it.

    `get_inlined_member` returns the map to evaluate in place of a load from a tensor, or None to keep the load.
    """

    def __init__(
        self, shape: Shape, location: LocationAttr, get_inlined_member: Callable[[SSAValue], FusionMember | None]
    ) -> None:
        self.shape = shape
        self.get_inlined_member = get_inlined_member
        self.builder = StencilNodeBuilder(location)
        self.point = self.builder.add_parallel_axes(shape)
        self.values: dict[SSAValue, list[Scalar]] = {}
        """For each tensor that is computed here: its value, or the parts of its complex value."""
        self._emitters: dict[Hashable, StencilMemberEmitter] = {}
        self._inline_depth = 0

    def get_accesses(self, tensor: SSAValue) -> tuple[Access, ...]:
        """Return the access to `tensor` at the domain's point: two for a complex tensor, otherwise one."""
        return _make_centered_accesses(self.point, self.shape, shape_of(tensor), kind(dtype_of(tensor)) == "c")

    def add_member(self, member: FusionMember) -> None:
        self._emitters = {}
        self._inline_depth = 0
        outputs = [result for result in member.node.results if result.first_use is not None]
        self.values |= {
            output: [self._emit_member(member, output, access) for access in self.get_accesses(output)]
            for output in outputs
        }

    def emit_load(self, tensor: SSAValue, access: Access, assumed_guards: Sequence[Guard]) -> Scalar:
        """Return the value of a load from `tensor`, valid wherever `assumed_guards` hold."""
        if access.is_unreachable:
            return self.builder.emit_literal(0, get_register_dtype(tensor))
        if tensor in self.values:
            if (offsets := self._get_offsets(tensor, access)) is None:
                raise NonLocalAccessError
            value = self._emit_shift(self.values[tensor][self._get_component_index(tensor, access)], offsets)
        elif member := self.get_inlined_member(tensor):
            value = self._emit_member(member, tensor, access)
        elif (
            is_interior_shape(shape_of(tensor), self.shape)
            and (offsets := self._get_offsets(tensor, access)) is not None
        ):
            centered = self.get_accesses(tensor)[self._get_component_index(tensor, access)]
            value = self._emit_shift(self.builder.emit_real_load(tensor, centered), offsets)
        else:
            return self.builder.emit_real_load(tensor, access)
        load_guards = [guard for guard in access.guards if guard not in assumed_guards]
        return self.builder.emit_predicate(load_guards).select(value, 0) if load_guards else value

    def _emit_member(self, member: FusionMember, tensor: SSAValue, access: Access) -> Scalar:
        self._inline_depth += 1
        if self._inline_depth > _MAX_INLINE_DEPTH or len(self._emitters) > _MAX_EVALUATIONS:
            raise NonLocalAccessError
        init = member.inits.get(member.node.results.index(tensor))
        value = None if init is None else self.emit_load(init, access, access.guards)
        for inverse in member.invert_stores(tensor) or ():
            source_point = inverse.get_source_point(access.indices)
            if not (point := source_point.add_guards(access.guards)).is_unreachable:
                emitter = self._emitters.setdefault((member, point), StencilMemberEmitter(self, member, point))
                stored = emitter.get_scalar(inverse.store.value)
                value = (
                    stored if value is None else self.builder.emit_predicate(source_point.guards).select(stored, value)
                )
        self._inline_depth -= 1
        return self.builder.emit_literal(0, get_register_dtype(tensor)) if value is None else value

    def _get_component_index(self, tensor: SSAValue, access: Access) -> int:
        return access.indices[-1].offset if kind(dtype_of(tensor)) == "c" else 0

    def _get_offsets(self, tensor: SSAValue, access: Access) -> tuple[int, ...] | None:
        return _compute_shift_offsets(self.get_accesses(tensor)[0], access, self.shape)

    def _emit_shift(self, value: Scalar, offsets: Sequence[int]) -> Scalar:
        axis_offsets = tuple(offset for offset, size in zip(offsets, self.shape, strict=True) if size > 1)
        if not any(axis_offsets) or isinstance(cast(Operation, to_ssa(value).owner), fused.LiteralOp):
            return value
        return self.builder.emit_shift(value, axis_offsets)


@lru_cache(maxsize=256)
def _make_centered_accesses(
    point: tuple[Index, ...], domain_shape: Shape, shape: Shape, is_complex: bool
) -> tuple[Access, ...]:
    indices = [index - (extent - size) // 2 for index, extent, size in zip(point, domain_shape, shape, strict=True)]
    return tuple(
        Access.of([*indices, *component], in_bounds_guards(indices, shape))
        for component in ([[0], [1]] if is_complex else [[]])
    )


@lru_cache(maxsize=1024)
def _compute_shift_offsets(center: Access, other: Access, domain_shape: Shape) -> tuple[int, ...] | None:
    """Return the shortest periodic offsets from `center` to `other`, if they are constant and within the radius.

    The guards of `other` may fix the point, as at a boundary.
    """
    fixed = _find_fixed_variables(other.guards)
    offsets = []
    for start, end, size in zip(center.indices, other.indices, domain_shape, strict=False):
        distance = (end - start).substitute(fixed) % size
        offsets.append((distance.offset + size // 2) % size - size // 2)
        if not distance.is_constant or abs(offsets[-1]) > MAX_STENCIL_RADIUS:
            return None
    return tuple(offsets) if all(part.is_constant for part in other.indices[len(domain_shape) :]) else None


def _find_fixed_variables(guards: Sequence[Guard]) -> dict[Variable, Index]:
    """Return the variables that `guards` restrict to a single value, with that value."""
    ranges: dict[Variable, tuple[int, int]] = {}
    for guard in guards:
        if len(guard.terms) == 1 and isinstance(atom := guard.terms[0][0], Variable):
            low, high = ranges.get(atom, (atom.low, atom.high))
            ranges[atom] = (max(low, -guard.offset), high) if guard.terms[0][1] > 0 else (low, min(high, guard.offset))
    return {variable: as_index(low) for variable, (low, high) in ranges.items() if low == high}
