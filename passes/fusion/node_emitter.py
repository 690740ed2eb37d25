"""Emits the node of a planned kernel by cloning its members into one builder."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from math import prod

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import dtype_of, shape_of
from gaia.dialects.index import Access, Guard, Index, Variable, as_index, delinearize, extent_of
from gaia.dialects.index.solving import count_assignments
from gaia.dialects.operation import get_int
from gaia.dialects.opnode import NO_TENSOR_CORES, SPARSE_SOFTMAX, fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import BodyCloner
from gaia.dialects.opnode.fused import FusedOp, get_register_dtype
from gaia.dialects.scalars import Scalar
from gaia.passes.fusion import costs
from gaia.passes.fusion.folding_builder import FoldingBuilder
from gaia.passes.fusion.iteration_space import IterationSpace
from gaia.passes.fusion.member import FusionMember
from gaia.passes.fusion.planned_kernel import FusionRoot, PlannedKernel, substitute_indices


def collect_member_names(nodes: Iterable[FusedOp]) -> list[str]:
    return [name for node in nodes for name in node.member_names]


def build_merged_node(builder: NodeBuilder, nodes: Sequence[FusedOp]) -> FusedOp:
    """Return the node of `builder`, which replaces `nodes` and inherits their names and attributes."""
    merged = builder.build_node(collect_member_names(nodes))
    for node in nodes:
        for name in (NO_TENSOR_CORES, SPARSE_SOFTMAX):
            if name in node.attributes:
                merged.attributes[name] = node.attributes[name]
    return merged


class MemberCloner(BodyCloner):
    """Clones a member at one point of the kernel that is being emitted."""

    def __init__(
        self,
        emitter: FusedNodeEmitter,
        member: FusionMember,
        bindings: Mapping[SSAValue, Index | Scalar],
        guards: Sequence[Guard] = (),
    ) -> None:
        super().__init__(emitter.builder, bindings, guards)
        self.emitter = emitter
        self.member = member

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        return self.emitter.emit_load(op.source, access, self.guards)

    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        self.emitter.emit_store(self.member.node.results[get_int(op.output)], access, value, op)

    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        # A reduction of size 1 was merged as a map, so the kernel's reduction axes are not its own.
        return state if self.member.reduction_size == 1 else super().emit_combiner_op(op, state)


class SerialReductionCloner(MemberCloner):
    """Clones an inlined reduction, as a serial loop at each point."""

    def get_dependencies(self, op: Operation) -> Iterable[SSAValue]:
        return () if isinstance(op, fused.ReductionAxesOp) else super().get_dependencies(op)

    def emit_op(self, op: Operation) -> Sequence[Index | Scalar]:
        if not isinstance(op, fused.ReductionAxesOp):
            return super().emit_op(op)
        reduction_axes = self.member.node.reduction_axes

        def emit_term(*counters: Index) -> list[Scalar]:
            bindings = self.value_map.copy()
            bindings.update(zip(reduction_axes, counters, strict=True))
            return list(map(MemberCloner(self.emitter, self.member, bindings, self.guards).get_scalar, op.state))

        extents = list(map(extent_of, reduction_axes))
        if prod(extents) > costs.MAX_UNROLLED_EXTENT:
            return self.builder.reduce_serially(op.combiner.data, extents, list(map(dtype_of, op.state)), emit_term)
        terms = [emit_term(*map(as_index, point)) for point in product(*map(range, extents))]
        return reduce(partial(self.builder.combine_states, op.combiner.data), terms)


class FusedNodeEmitter:
    """Emits one kernel.

    A 16-bit float that stays in registers is not rounded, unless it comes from one of `rounded_members`. Their values
    are also computed or read elsewhere, and must have the bits that a store gives them.
    """

    def __init__(
        self,
        kernel: PlannedKernel,
        producers: Mapping[SSAValue, FusionMember],
        rounded_members: Collection[FusionMember],
    ) -> None:
        self.kernel = kernel
        self.producers = producers
        self.rounded_members = rounded_members
        anchor = next((root for root in kernel.roots if root.member.reduction_ops), kernel.roots[-1])
        self.builder = FoldingBuilder(anchor.member.node.location)
        self.current_root = anchor
        self.output_indices: dict[SSAValue, int] = {}
        self.forwarded_values: dict[SSAValue, list[Scalar]] = {}
        self.cloners: dict[Hashable, MemberCloner] = {}

    def build_node(self, space: IterationSpace, outputs: Sequence[SSAValue]) -> FusedOp:
        builder = self.builder
        for output in outputs:
            member = self.producers[output]
            init = member.inits.get(member.node.results.index(output))
            self.output_indices[output] = builder.add_output(shape_of(output), dtype_of(output), init)
        values: dict[Variable, Index] = {}
        declarations = (
            (space.parallel_axes, builder.add_parallel_axes),
            (space.reduction_axes, builder.add_reduction_axes),
        )
        for groups, add_axes in declarations:
            for group, axis in zip(groups, add_axes(map(count_assignments, groups)), strict=True):
                values.update(zip(group, delinearize(axis, [digit.extent for digit in group]), strict=True))
        for constants in product(*(range(digit.extent) for digit in space.unrolled_axes)):
            values.update(zip(space.unrolled_axes, map(as_index, constants), strict=True))
            self.forwarded_values = {}
            for root in self.kernel.roots:
                self._emit_root(root, substitute_indices(root.point, values))
        return build_merged_node(builder, [member.node for member in self.kernel.members])

    def _emit_root(self, root: FusionRoot, point: Sequence[Index]) -> None:
        self.current_root = root
        member = root.member
        cloner = MemberCloner(self, member, dict(zip(member.arguments, point, strict=True)))
        cloner.emit_effects(member.iter_slice_ops(member.get_backward_slice(root.outputs)))

    def emit_store(self, tensor: SSAValue, access: Access, value: Scalar, op: fused.StoreOp) -> None:
        self.forwarded_values.setdefault(tensor, []).append(value)
        if tensor in self.output_indices:
            self.builder.emit_real_store(self.output_indices[tensor], access, value, op.combiner_name)

    def emit_load(self, tensor: SSAValue, access: Access, assumed_guards: Sequence[Guard]) -> Scalar:
        """Return the value of a load from `tensor`, valid wherever `assumed_guards` hold."""
        builder = self.builder
        member = self.producers.get(tensor)
        is_inlined = member in self.current_root.inlined_members
        if access.is_unreachable or not (is_inlined or tensor in self.current_root.inputs):
            # The plan leaves out a load only if its guards never hold.
            return builder.emit_literal(0, get_register_dtype(tensor))
        if member is not None and is_inlined:
            value = self._recompute_element(member, tensor, access)
        elif components := self.forwarded_values.get(tensor):
            value = components[0]
            if len(components) > 1:
                is_imaginary = builder.emit_predicate([access.indices[-1] - 1])
                value = is_imaginary.select(components[1], components[0])
        else:
            return builder.emit_real_load(tensor, access)
        if member in self.rounded_members or (is_inlined and self.current_root.member.is_matmul):
            value = builder.round_to_storage(value, dtype_of(tensor))
        load_guards = [guard for guard in access.guards if guard not in assumed_guards]
        return builder.emit_predicate(load_guards).select(value, 0) if load_guards else value

    def _recompute_element(self, member: FusionMember, tensor: SSAValue, access: Access) -> Scalar:
        builder = self.builder
        value = None
        for inverse in member.invert_stores(tensor) or ():
            source_point = inverse.get_source_point(access.indices)
            point = source_point.add_guards(access.guards)
            if not point.is_unreachable:
                stored = self._get_cloner(member, point).get_scalar(inverse.store.value)
                value = stored if value is None else builder.emit_predicate(source_point.guards).select(stored, value)
        return builder.emit_literal(0, get_register_dtype(tensor)) if value is None else value

    def _get_cloner(self, member: FusionMember, point: Access) -> MemberCloner:
        # A value emitted inside a loop is out of scope after it, so each block has its own cloners.
        key = (member, point, self.builder.block)
        if key not in self.cloners:
            bindings: dict[SSAValue, Index | Scalar] = dict(zip(member.arguments, point.indices, strict=False))
            cloner_class = SerialReductionCloner if member.reduction_ops else MemberCloner
            self.cloners[key] = cloner_class(self, member, bindings, point.guards)
            self.cloners[key].emit_effects(member.checks)
        return self.cloners[key]
