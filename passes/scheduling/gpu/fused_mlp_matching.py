"""Matches fused MLPs: chains of matmuls in which each row of a result depends only on that row of earlier results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import DType, dtype_of, kind
from gaia.dialects.index import Index, count_iterations, extent_of, make_variable
from gaia.dialects.opnode import NO_TENSOR_CORES, fused
from gaia.dialects.rounding import round_up
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, MemoryAccess, compute_backward_slice, delinearize_axes
from gaia.passes.analysis.matmul import MatmulTerm, match_matmul
from gaia.passes.analysis.matmul_problem import infer_half_dtype
from gaia.passes.analysis.strided_views import StridedView, find_strided_view
from gaia.passes.fusion.graph import get_op_position

MAX_LAYER_WIDTH = 256
"""The most columns of all the matmuls of one layer together. A thread holds half as many accumulators."""

K_TILE_SIZE = 64
"""The K extent of one pipeline stage of the first layer's input."""

_MIN_ROWS = 16
_SMALL_WEIGHT_BYTES = 64 << 10
"""Every workgroup loads all the weights. More than this is profitable only if each has enough rows."""

_INPUT_STAGE_BYTES = 66 << 10
"""Shared memory for the stages of the input, with their mbarriers."""


def get_padded_extent(axis: Axis) -> int:
    return round_up(extent_of(axis), 32)


@dataclass(frozen=True, eq=False)
class MlpLayer:
    """A node's matmuls of 16-bit floats. Their right operands, the weights, are the same for all rows."""

    accesses: AccessAnalysis
    m_axes: tuple[Axis, ...]
    n_axis: Axis
    k_axis: Axis
    matmuls: tuple[MatmulTerm, ...]
    dtype: DType

    @staticmethod
    def match_node(node: Operation) -> MlpLayer | None:
        if not isinstance(node, fused.FusedOp) or len(node.reduction_axes) != 1 or node.inits:
            return None
        if node.has_op(fused.WithinOp):
            return None  # A fused MLP would compute the padding, which a separate matmul skips.
        if NO_TENSOR_CORES in node.attributes or not (matmul := match_matmul(node)) or matmul.batch_axes:
            return None
        m_axes = matmul.m_axes
        n_axes = matmul.n_axes
        terms = matmul.terms
        if count_iterations(m_axes) < count_iterations(n_axes):
            m_axes, n_axes = n_axes, m_axes
            terms = tuple(MatmulTerm(term.accumulate, term.right, term.left) for term in terms)
        dtypes = {infer_half_dtype(value) for term in terms for value in (term.left, term.right)}
        is_narrow = len(n_axes) == 1 and len(terms) * get_padded_extent(n_axes[0]) <= MAX_LAYER_WIDTH
        if not (is_narrow and len(dtypes) == 1 and (dtype := dtypes.pop())) or count_iterations(m_axes) < _MIN_ROWS:
            return None
        return MlpLayer(AccessAnalysis(node), m_axes, n_axes[0], node.reduction_axes[0], terms, dtype)

    @property
    def node(self) -> fused.FusedOp:
        return self.accesses.node

    @property
    def m_size(self) -> int:
        return count_iterations(self.m_axes)

    @property
    def weight_bytes(self) -> int:
        k_size = round_up(extent_of(self.k_axis), K_TILE_SIZE)
        return len(self.matmuls) * k_size * get_padded_extent(self.n_axis) * self.dtype.itemsize

    @cached_property
    def input_view(self) -> StridedView | None:
        """The view of the left operand, if there is only one and it can be copied in boxes."""
        left_operands = {matmul.left for matmul in self.matmuls}
        view = (
            find_strided_view(self.accesses, left_operands.pop())
            if len(left_operands) == len(self.m_axes) == 1
            else None
        )
        is_copyable = view and view.contiguous_axis is self.k_axis and view.is_zero_padded(self.k_axis)
        return view if view and is_copyable and view.can_tile(self.m_axes[0], [*self.m_axes, self.k_axis]) else None

    def compute_address(self, reference: MemoryAccess, column_axis: Axis) -> Index | None:
        """Return the address of `reference` in terms of the row and `column_axis`, or None if it depends on more."""
        point = {
            **delinearize_axes(make_variable("row", self.m_size), self.m_axes),
            column_axis: make_variable("across", extent_of(column_axis)),
        }
        values = {self.accesses.get_atom(axis): index for axis, index in point.items()}
        is_plain = not reference.access.guards and reference.address.variables == values.keys()
        return reference.address.substitute(values) if is_plain and reference.op.parent_op() is self.node else None

    @cached_property
    def output_addresses(self) -> dict[SSAValue, Index | None]:
        """The address at which each result is stored, or None if it cannot be forwarded in registers."""
        is_stored_once = len(self.accesses.stores) == len(self.node.results)
        return {
            store.tensor: self.compute_address(store, self.n_axis)
            if is_stored_once and kind(dtype_of(store.tensor)) != "c"
            else None
            for store in self.accesses.stores
        }

    def can_fuse_after(self, earlier_layers: Sequence[MlpLayer]) -> bool:
        """Whether this layer reads the results of `earlier_layers` only in its own row, along its K or N axis."""
        addresses = {tensor: address for layer in earlier_layers for tensor, address in layer.output_addresses.items()}
        forwarded = [access for access in self.accesses.memory_accesses if access.tensor in addresses]
        return (
            self.m_size == earlier_layers[0].m_size
            and get_padded_extent(self.k_axis) <= MAX_LAYER_WIDTH
            and None not in addresses.values()
            and all(
                addresses[access.tensor]
                in (self.compute_address(access, self.k_axis), self.compute_address(access, self.n_axis))
                for access in forwarded
            )
        )


@dataclass(frozen=True)
class FusedMlp:
    layers: tuple[MlpLayer, ...]

    @property
    def nodes(self) -> list[fused.FusedOp]:
        return [layer.node for layer in self.layers]

    @cached_property
    def inputs(self) -> list[SSAValue]:
        return list(
            dict.fromkeys(value for node in self.nodes for value in node.inputs if value.owner not in self.nodes)
        )

    def get_external_users(self, result: SSAValue) -> list[Operation]:
        return [use.operation for use in result.uses if not any(node.is_ancestor(use.operation) for node in self.nodes)]

    @cached_property
    def outputs(self) -> list[SSAValue]:
        *inner, last = self.nodes
        return [
            *(result for node in inner for result in node.results if self.get_external_users(result)),
            *last.results,
        ]

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.layers)

    def is_profitable(self, target: Target) -> bool:
        """Whether the weights leave room for the input's stages, and no wide intermediate result must be stored.

        A layer that stores such a result is faster in its own kernel, where a thread's stores are whole vectors.
        """
        wide_nodes = [
            layer.node for layer in self.layers[:-1] if get_padded_extent(layer.n_axis) > MAX_LAYER_WIDTH // 2
        ]
        if any(self.get_external_users(result) for node in wide_nodes for result in node.results):
            return False
        fills_device = self.layers[0].m_size >= 128 * target.compute_unit_count
        return self.weight_bytes <= min(
            target.shared_bytes - _INPUT_STAGE_BYTES, 1 << 30 if fills_device else _SMALL_WEIGHT_BYTES
        )

    def can_sink_to_last_node(self, positions: Mapping[Operation, int]) -> bool:
        """Whether all the layers can run at the position of the last one."""
        users = (user for result in self.outputs for user in self.get_external_users(result))
        return all(get_op_position(user, positions) > positions[self.nodes[-1]] for user in users)


def find_fused_mlps(ops: Sequence[Operation], target: Target) -> Iterator[FusedMlp]:
    positions = {op: position for position, op in enumerate(ops)}
    mlps: dict[object, FusedMlp] = {}
    """The chains so far, by their last node."""
    for layer in filter(None, map(MlpLayer.match_node, ops)):
        sources = [
            op.source.owner for op in compute_backward_slice([layer.matmuls[0].left]) if isinstance(op, fused.LoadOp)
        ]
        predecessor = max(
            (mlps[source] for source in sources if source in mlps),
            key=lambda mlp: positions[mlp.nodes[-1]],
            default=None,
        )
        mlp = (
            FusedMlp((*predecessor.layers, layer)) if predecessor and layer.can_fuse_after(predecessor.layers) else None
        )
        if predecessor and mlp and mlp.is_profitable(target) and mlp.can_sink_to_last_node(positions):
            del mlps[predecessor.nodes[-1]]
            mlps[layer.node] = mlp
        elif layer.input_view or get_padded_extent(layer.k_axis) <= MAX_LAYER_WIDTH:
            mlps[layer.node] = FusedMlp((layer,))
    return (mlp for mlp in mlps.values() if len(mlp.layers) > 1)
