"""The kernel of a named op, and the fused nodes that a GEMV absorbs as its prologue and epilogues."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects import opnode
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit
from gaia.dialects.elements import shape_of, size_of
from gaia.dialects.index import Access, Guard, Index, count_iterations, less_than, linearize
from gaia.dialects.index.solving import get_mixed_radix_terms, invert_index
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.panel_layout import PANEL_ROWS
from gaia.dialects.opnode.structural_key import compute_structural_key
from gaia.dialects.rounding import ceil_divide, largest_power_of_two_divisor
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, delinearize_axes
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, KernelScope, TileBody
from gaia.passes.scheduling.gpu.reduction import ReductionBody

MAX_PROLOGUE_INSTRUCTIONS = 1 << 19
"""Every workgroup runs the whole prologue."""

MAX_PROLOGUE_BYTES = 96 << 10
"""An SM loads this many bytes in about the time of a launch."""

MAX_PROLOGUE_POINTS = 1 << 14
"""A prologue's iteration points stay in registers."""


@dataclass(frozen=True)
class CompositeGroup:
    """A named op, the node that computes its vector, and the nodes that read its result."""

    op: Operation
    prologue: fused.FusedOp | None = None
    epilogues: tuple[fused.FusedOp, ...] = ()

    @property
    def nodes(self) -> list[fused.FusedOp]:
        return [*([self.prologue] if self.prologue else []), *self.epilogues]

    @property
    def members(self) -> list[Operation]:
        return [*([self.prologue] if self.prologue else []), self.op, *self.epilogues]

    @property
    def _intermediates(self) -> set[SSAValue]:
        return {*(self.op.operands[1:2] if self.prologue else ()), *(self.op.results if self.epilogues else ())}

    @property
    def _operands(self) -> list[SSAValue]:
        return [*self.op.operands, *(value for node in self.nodes for value in node.inputs)]

    @property
    def inputs(self) -> list[SSAValue]:
        intermediates = self._intermediates
        return [value for value in dict.fromkeys(self._operands) if value not in intermediates]

    @property
    def outputs(self) -> list[SSAValue]:
        intermediates = self._intermediates
        return [value for op in self.members for value in op.results if value not in intermediates]

    @property
    def structural_key(self) -> Hashable:
        tensors = [*self._operands, *(value for op in self.members for value in op.results)]
        op_key = self.op.name, *self.op.properties.items(), *self.op.operand_types, *self.op.result_types
        return *op_key, bool(self.prologue), *map(compute_structural_key, self.nodes), *map(tensors.index, tensors)


class CompositeKernel(KernelScope):
    """The kernel of a `CompositeGroup`."""

    def __init__(self, group: CompositeGroup, target: Target) -> None:
        super().__init__([*group.inputs, *group.outputs], group.op.location, target)
        self.fusion_group = group

    def make_node_builder(self, node: fused.FusedOp) -> KernelBuilder:
        return KernelBuilder(node, self.target, self)


class GemvFusionMatcher:
    """Finds the prologue and epilogues of each GEMV in a block."""

    def __init__(self, block: Block, target: Target) -> None:
        self.block = block
        self.target = target
        self.op_positions = {op: position for position, op in enumerate(block.ops)}

    def get_users(self, value: SSAValue) -> set[Operation]:
        return {self.block.find_ancestor_op_in_block(use.operation) or use.operation for use in value.uses}

    def match_group(self, op: opnode.GemvOp) -> CompositeGroup:
        """Returns the largest legal group. It runs at its last member's position, so no earlier op may use a result."""
        prologue = self._find_prologue(op)
        epilogues = self._find_epilogues(op)
        for group in (
            CompositeGroup(op, prologue, epilogues),
            CompositeGroup(op, None, epilogues),
            CompositeGroup(op, prologue),
        ):
            position = self.op_positions[group.members[-1]]
            users = (user for output in group.outputs for user in self.get_users(output))
            dominates_users = all(self.op_positions.get(user, position + 1) > position for user in users)
            if dominates_users and len(group.inputs) + len(group.outputs) < self.target.max_parameters:
                return group
        return CompositeGroup(op)

    def _find_prologue(self, op: opnode.GemvOp) -> fused.FusedOp | None:
        node = op.vector.owner
        if not self._is_candidate(node) or self.get_users(op.vector) != {op} or op.vector is op.weights:
            return None
        assert isinstance(node, fused.FusedOp)
        point_count = count_iterations(node.body.block.args)
        accesses = AccessAnalysis(node)
        loads = set(node.iter_loads())
        loaded_bytes = sum(access.traffic_bytes for access in accesses.memory_accesses if access.op in loads)
        is_one_tile = not (node.reduction_axes and node.parallel_axes) and point_count <= MAX_PROLOGUE_POINTS
        has_plain_stores = not node.inits and all(store.parent_op() is node for store in node.iter_stores())
        is_cheap = (
            size_of(op.vector) <= MAX_PROLOGUE_POINTS
            and point_count * accesses.dynamic_instructions <= MAX_PROLOGUE_INSTRUCTIONS
            and loaded_bytes <= MAX_PROLOGUE_BYTES
        )
        return node if is_one_tile and has_plain_stores and is_cheap else None

    def _find_epilogues(self, op: opnode.GemvOp) -> tuple[fused.FusedOp, ...]:
        """Returns all users of the result in program order, or none unless every one can be an epilogue."""
        users = self.get_users(op.result)
        nodes = [user for user in users if isinstance(user, fused.FusedOp) and self._is_candidate(user)]
        if len(nodes) < len(users) or size_of(op.result) != op.matrix_shape[0]:
            return ()
        are_fusible = all(
            op.result not in node.inits and _find_anchor_address(AccessAnalysis(node), op.result) is not None
            for node in nodes
        )
        return tuple(sorted(nodes, key=self.op_positions.__getitem__)) if are_fusible else ()

    def _is_candidate(self, node: object) -> bool:
        return isinstance(node, fused.FusedOp) and node in self.op_positions and not node.first_shift


def _find_anchor_address(accesses: AccessAnalysis, gemv_result: SSAValue) -> Index | None:
    """Returns an invertible address in `gemv_result` for each point of an elementwise node.

    Returns None unless every other element of `gemv_result` that the point loads is in the same panel.
    """
    node = accesses.node
    loads = [access for access in accesses.memory_accesses if access.tensor is gemv_result]
    if not node.is_map:
        return None
    axis_atoms = {accesses.get_atom(axis) for axis in node.parallel_axes}
    panels = {load.address // PANEL_ROWS for load in loads}
    if len(panels) > 1 or any(load.op.parent_op() is not node for load in loads):
        return None
    addresses = (load.address for load in loads if not load.access.guards and set(load.address.variables) == axis_atoms)
    return next((address for address in addresses if get_mixed_radix_terms(address) is not None), None)


def _hoist_loads(body: TileBody, unavailable: SSAValue | None = None) -> None:
    """Emits now the loads whose addresses depend on no reduction, no loop, and no load of the tensor `unavailable`."""
    deferred: set[SSAValue] = set()
    for op in body.kernel.node.body.block.ops:
        is_load = isinstance(op, fused.LoadOp)
        must_wait = isinstance(op, fused.ReductionAxesOp | fused.LoopOp) or (is_load and op.operands[0] is unavailable)
        if must_wait or not deferred.isdisjoint(op.operands):
            deferred.update(op.results)
        elif is_load:
            body.get_scalar(op.results[0])


class GemvPrologue(ReductionBody):
    """The node that computes the vector, run in full by every workgroup.

    `store_element` receives the elements of the vector. Only the first workgroup stores the node's other outputs.
    """

    def __init__(
        self,
        kernel: CompositeKernel,
        workgroup_id: Index,
        thread_count: int,
        store_element: Callable[[Index, Scalar, Sequence[Guard]], None],
    ) -> None:
        node = kernel.fusion_group.prologue
        assert node is not None
        node_builder = kernel.make_node_builder(node)
        accesses = node_builder.accesses
        axes: list[Axis] = [*node.reduction_axes, *accesses.sort_by_stride(node.parallel_axes)]
        point_count = count_iterations(axes)
        vector_width = min(
            accesses.choose_vector_width(axes, kernel.target.vector_bytes), largest_power_of_two_divisor(point_count)
        )
        vectors_per_thread = ceil_divide(point_count, thread_count * vector_width)
        layout = Layout.of(
            [register_digit(vectors_per_thread), thread_digit(thread_count), register_digit(vector_width)]
        )
        point = kernel.builder.emit_iota(layout, -1)
        super().__init__(node_builder, delinearize_axes(point, axes), [(axes, less_than(point, point_count))], layout)
        self.vector = kernel.fusion_group.op.operands[1]
        self.workgroup_id = workgroup_id
        self.store_element = store_element
        _hoist_loads(self)

    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        if op.destination is self.vector:
            self.store_element(linearize(access.indices, shape_of(self.vector)), value, access.guards)
        else:
            super().emit_store(op, access.add_guards([less_than(self.workgroup_id, 1)]), value)


class GemvEpilogue(TileBody):
    """An elementwise node, with one thread for each `element` of the GEMV's result, which `load_result` reads.

    The node's other loads are emitted at construction, so that their latency overlaps the GEMV.
    """

    def __init__(
        self,
        kernel: CompositeKernel,
        node: fused.FusedOp,
        element: Index,
        guards: Iterable[Guard],
        load_result: Callable[[Index, Sequence[Guard]], Scalar],
    ) -> None:
        self.gemv_result = kernel.fusion_group.op.results[0]
        self.load_result = load_result
        node_builder = kernel.make_node_builder(node)
        accesses = node_builder.accesses
        anchor = _find_anchor_address(accesses, self.gemv_result)
        solution = None if anchor is None else invert_index(anchor, element)
        assert solution is not None
        axis_indices, solution_guards = solution
        super().__init__(node_builder, {axis: axis_indices[accesses.get_atom(axis)] for axis in node.parallel_axes})
        self.guards = (*guards, *solution_guards)
        _hoist_loads(self, self.gemv_result)

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        if op.source is not self.gemv_result:
            return super().emit_load(op, access)
        return self.load_result(linearize(access.indices, shape_of(self.gemv_result)), access.guards)
