"""Finds the stencil chains of a block: a stencil, and the maps of about its shape that depend on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import Shape, dtype_of, shape_of
from gaia.dialects.index import Index, Mod
from gaia.dialects.operation import erase_op, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.fused import FusedOp
from gaia.passes.fusion.member import FusionMember
from gaia.passes.fusion.node_emitter import build_merged_node
from gaia.passes.fusion.stencils.iteration_domain import (
    MAX_STENCIL_RADIUS,
    NonLocalAccessError,
    StencilDomain,
    is_interior_shape,
)

MIN_INNER_EXTENT = 16
"""A shorter last axis leaves most of a tile empty."""

_MAX_GAP_OPS = 96
"""A chain ends after this many consecutive ops that are not part of it, which keeps the search linear."""


def _is_shifted_index(index: Index) -> bool:
    """Whether the index is an axis plus a small constant, perhaps wrapped around."""
    if isinstance(wrapped := index.atom, Mod):
        return (
            len(wrapped.left.terms) == 1
            and 0 < (wrapped.left.offset + MAX_STENCIL_RADIUS) % wrapped.right.offset <= 2 * MAX_STENCIL_RADIUS
        )
    return len(index.terms) == 1 and index.terms[0][1] == 1 and 0 < abs(index.offset) <= 2 * MAX_STENCIL_RADIUS


class MapClassification:
    """The static maps of a block.

    Its stencils are those that compute, and load at a shifted index or from a shifted view.
    """

    def __init__(self, block: Block) -> None:
        self.nodes: set[Operation] = set()
        self.views: set[Operation] = set()
        self.stencils: set[Operation] = set()
        self._loads: dict[Operation, list[fused.LoadOp]] = {}
        shifted_views: set[SSAValue] = set()
        for node in block.ops:
            if not isinstance(node, FusedOp) or node.reduction_axes:
                continue
            ops = list(node.body.block.ops)
            if not all(isinstance(op, fused.STATIC_MAP_OPS) for op in ops):
                continue
            self.nodes.add(node)
            loads = self._loads[node] = [op for op in ops if isinstance(op, fused.LoadOp)]
            is_shifted = any(
                op.source in shifted_views or any(map(_is_shifted_index, op.access.data.indices)) for op in loads
            )
            operators = {op.operator.data for op in ops if isinstance(op, fused.ApplyOp)}
            has_unguarded_load = any(not op.access.data.guards for op in loads)
            if not node.operands and (not operators or (operators == {"select"} and not has_unguarded_load)):
                self.views.add(node)
                shifted_views.update(node.results if is_shifted else ())
            elif is_shifted:
                self.stencils.add(node)

    def get_inputs(self, op: Operation) -> Sequence[SSAValue]:
        """Like `get_used_values`, without walking the body of a map."""
        return [*op.operands, *(load.source for load in self._loads[op])] if op in self.nodes else get_used_values(op)

    def collect_shapes(self) -> set[Shape]:
        """Return the shapes of the tensors that the maps compute, and of their external inputs."""
        computed = (value for node in self.nodes - self.views for value in node.results)
        inputs = (value for node in self.nodes for value in self.get_inputs(node) if value.owner not in self.nodes)
        return {shape_of(value) for value in (*computed, *inputs)}


class StencilChain:
    """Grows forwards from the stencil `start`. Other ops that depend on it are inlined, or deferred until after it."""

    def __init__(self, maps: MapClassification, start: Operation, shape: Shape) -> None:
        self.maps = maps
        self.domain = StencilDomain(shape, start.location, self._get_inlined_member)
        self.members: list[FusedOp] = []
        self.deferred_ops: list[Operation] = []
        self.inlined_ops: dict[Operation, None] = {}
        self._dependent_ops: set[Operation | Block] = set()
        self._member_cache: dict[Operation, FusionMember | None] = {}
        self._collect_members(start)
        self.node, self.outputs = self._build_node()
        """The tensors that the results of `node` replace. `node` is the whole chain, and is in no block."""

    def _get_member(self, op: Operation | Block) -> FusionMember | None:
        """Return the `FusionMember` of `op` if it is a static map whose stores are all invertible."""
        if not isinstance(op, FusedOp) or op not in self.maps.nodes:
            return None
        if op not in self._member_cache:
            member = FusionMember(op)
            self._member_cache[op] = member if all(member.invert_stores(result) for result in op.results) else None
        return self._member_cache[op]

    def _collect_members(self, start: Operation) -> None:
        op: Operation | None = start
        gap_ops: list[Operation] = []
        while op is not None and len(gap_ops) < _MAX_GAP_OPS:
            is_dependent = any(value.owner in self._dependent_ops for value in self.maps.get_inputs(op))
            if (is_dependent or op in self.maps.stencils) and self._try_add_member(op):
                self.deferred_ops += [gap_op for gap_op in gap_ops if gap_op in self._dependent_ops]
                gap_ops = []
            elif op is start or (is_dependent and not isinstance(op, FusedOp)):
                break
            else:
                gap_ops.append(op)
                self._dependent_ops.update([op] if is_dependent else [])
            op = op.next_op

    def _try_add_member(self, op: Operation) -> bool:
        is_computation = op in self.maps.nodes and op not in self.maps.views
        fits_domain = is_computation and all(
            is_interior_shape(shape_of(result), self.domain.shape) for result in op.results
        )
        if not fits_domain or (member := self._get_member(op)) is None:
            return False
        try:
            self.domain.add_member(member)
        except NonLocalAccessError:
            return False
        self.members.append(member.node)
        self._dependent_ops.add(op)
        return True

    def _get_inlined_member(self, tensor: SSAValue) -> FusionMember | None:
        owner = tensor.owner
        member = self._get_member(owner) if owner in self.maps.views or owner in self._dependent_ops else None
        if member is not None:
            self.inlined_ops[member.node] = None
        elif owner in self._dependent_ops:
            raise NonLocalAccessError
        return member

    def _build_node(self) -> tuple[FusedOp, list[SSAValue]]:
        absorbed: set[Operation | None] = set(self.members)
        for op in reversed(self.deferred_ops):
            if op in self.inlined_ops and not any(_is_used_outside(result, absorbed) for result in op.results):
                absorbed.add(op)
        self.deferred_ops = [op for op in self.deferred_ops if op not in absorbed]
        builder = self.domain.builder
        outputs = [tensor for tensor in self.domain.values if _is_used_outside(tensor, absorbed)]
        for tensor in outputs:
            output_index = builder.add_output(shape_of(tensor), dtype_of(tensor))
            for access, value in zip(self.domain.get_accesses(tensor), self.domain.values[tensor], strict=True):
                builder.emit_real_store(output_index, access, value)
        return build_merged_node(builder, self.members), outputs

    def replace_with(self, nodes: list[FusedOp], results: list[SSAValue]) -> None:
        """Replace the members by `nodes`, and `outputs` by `results`."""
        last = self.members[-1]
        assert last.parent is not None
        for op in self.deferred_ops:
            op.detach()
        last.parent.insert_ops_after([*nodes, *self.deferred_ops], last)
        for old, new in zip(self.outputs, results, strict=True):
            old.replace_all_uses_with(new)
        worklist = [*self.members, *self.inlined_ops]
        while worklist:
            op = worklist.pop()
            if op.parent is not None and all(result.first_use is None for result in op.results):
                sources = [value.owner for value in self.maps.get_inputs(op)]
                erase_op(op)
                worklist += [source for source in sources if isinstance(source, FusedOp) and source in self.maps.nodes]


def _is_used_outside(tensor: SSAValue, nodes: set[Operation | None]) -> bool:
    return any(nodes.isdisjoint((use.operation, use.operation.parent_op())) for use in tensor.uses)


def iter_stencil_chains(block: Block) -> Iterator[StencilChain]:
    """Yield each chain, which the caller may replace. Exhaust the iterator, so that their nodes are erased."""
    maps = MapClassification(block)
    shapes = maps.collect_shapes() if maps.stencils else set()
    chained_ops = set[Operation]()
    for op in [op for op in block.ops if op in maps.stencils]:
        if op in chained_ops or op.parent is None:
            continue
        result_shape = shape_of(op.results[0])
        shape = tuple(
            map(
                max,
                zip(result_shape, *(other for other in shapes if is_interior_shape(result_shape, other)), strict=True),
            )
        )
        if shape and shape[-1] >= MIN_INNER_EXTENT:
            chain = StencilChain(maps, op, shape)
            chained_ops.update(chain.members)
            yield from [chain] if chain.outputs else []
            chain.node.erase()
