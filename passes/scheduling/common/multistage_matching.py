"""Finds the stages of multistage kernels: elementwise nodes in which a batch element loads only what it stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd, prod
from operator import mul

from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import bytes_of, shape_of, size_of
from gaia.dialects.index import Index, Variable, delinearize, extent_of, linearize, make_variable
from gaia.dialects.operation import get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, MemoryAccess

MAX_STAGES = 16

RESERVED_PARAMETERS = 8
"""Kernel parameters that a chain's inputs and outputs leave free."""

LAUNCH_COST_INSTRUCTIONS = 1 << 19
"""Instructions that one SM runs in about the time of a launch and a round trip through global memory."""


def get_batch_stride(tensor: SSAValue, batch_size: int) -> int:
    """Returns the distance between the addresses of consecutive batch elements."""
    return prod(fused.get_indexed_shape(tensor)) // batch_size


@dataclass(frozen=True)
class BatchSplit:
    """A node's axes, as the digits of a batch index and of an inner index. One axis may have a digit in both."""

    batch_extents: dict[Axis, int]
    inner_extents: dict[Axis, int]

    @property
    def inner_size(self) -> int:
        return prod(self.inner_extents.values())

    def compute_axis_indices(self, batch_index: Index, inner_index: Index) -> dict[Axis, Index]:
        inner_digits = delinearize(inner_index, list(self.inner_extents.values()))
        batch_digits = delinearize(batch_index, list(self.batch_extents.values()))
        indices = dict(zip(self.inner_extents, inner_digits, strict=True))
        for axis, digit in zip(self.batch_extents, batch_digits, strict=True):
            indices[axis] = digit * self.inner_extents.get(axis, 1) + indices.get(axis, 0)
        return indices


class KernelStage:
    """One node of a chain. It caches its analyses, because it is tried in several candidate chains."""

    def __init__(self, node: fused.FusedOp) -> None:
        self.node = node
        self._split_cache: dict[tuple[int, frozenset[SSAValue]], BatchSplit | None] = {}

    @cached_property
    def accesses(self) -> AccessAnalysis:
        return AccessAnalysis(self.node)

    @cached_property
    def tensors(self) -> frozenset[SSAValue]:
        return frozenset([*self.node.inputs, *self.node.results])

    def find_batch_split(self, batch_size: int, intermediates: frozenset[SSAValue]) -> BatchSplit | None:
        """Returns a split in which each batch element accesses only its own part of `intermediates`, or None."""
        if (key := (batch_size, intermediates & self.tensors)) not in self._split_cache:
            accesses = [access for access in self.accesses.memory_accesses if access.tensor in intermediates]
            split = self._split_axes(batch_size, accesses)
            self._split_cache[key] = split if split and self._has_disjoint_batches(split, accesses) else None
        return self._split_cache[key]

    def _split_axes(self, batch_size: int, intermediate_accesses: Sequence[MemoryAccess]) -> BatchSplit | None:
        """Takes the digits of the batch index from the axes with the largest strides."""
        accesses = self.accesses
        batch_extents: dict[Axis, int] = {}
        inner_extents: dict[Axis, int] = {}
        strides = {atom: abs(stride) for atom, stride in intermediate_accesses[0].address.terms}
        remaining_size = batch_size
        for axis in sorted(self.node.parallel_axes, key=lambda axis: -strides.get(accesses.get_atom(axis), 0)):
            extent = extent_of(axis)
            batch_extent = min(remaining_size, extent)
            if remaining_size % batch_extent or extent % batch_extent:
                return None
            remaining_size //= batch_extent
            if batch_extent > 1:
                batch_extents[axis] = batch_extent
            if batch_extent < extent:
                inner_extents[axis] = extent // batch_extent
        if remaining_size != 1:
            return None
        order = list(inner_extents)
        if (primary := self.find_primary_access(intermediate_accesses)) and primary.fastest_axis in inner_extents:
            order = accesses.sort_by_stride(order, primary)
        return BatchSplit(batch_extents, {axis: inner_extents[axis] for axis in order})

    def find_primary_access(self, intermediate_accesses: Sequence[MemoryAccess]) -> MemoryAccess | None:
        """Returns the access to global memory that the thread order should coalesce."""
        candidates = [
            access
            for access in self.accesses.memory_accesses
            if len(access.strides) == len(self.node.parallel_axes)
            and access not in intermediate_accesses
            and access.fastest_axis is not None
        ]
        return self.accesses.find_primary_access(candidates) if candidates else None

    def _has_disjoint_batches(self, split: BatchSplit, intermediate_accesses: Sequence[MemoryAccess]) -> bool:
        """Whether the leading indices determine the batch index. The others are in range wherever the guards hold."""
        batch_size = prod(split.batch_extents.values())
        batch_index = make_variable("item", batch_size)
        point = self.make_substitution(
            split.compute_axis_indices(batch_index, make_variable("point", split.inner_size))
        )
        for access in intermediate_accesses:
            shape = fused.get_indexed_shape(access.tensor)
            rank = next(rank for rank in range(len(shape) + 1) if prod(shape[:rank]) % batch_size == 0)
            leading_index = linearize(access.op.access.data.indices[:rank], shape[:rank]).substitute(
                {variable: self.accesses.get_variable(symbol) for variable, symbol in access.op.get_bindings()}
            )
            inner_address = access.address.substitute(point) - batch_index * get_batch_stride(access.tensor, batch_size)
            accessed_batch = leading_index.substitute(point) // (prod(shape[:rank]) // batch_size)
            if accessed_batch is not batch_index or inner_address.variables & batch_index.variables:
                return False
        return True

    def make_substitution(self, point: dict[Axis, Index]) -> dict[Variable, Index]:
        return {self.accesses.get_atom(axis): index for axis, index in point.items() if extent_of(axis) > 1}


@dataclass(frozen=True, eq=False)
class StageChain:
    stages: tuple[KernelStage, ...]
    """In program order."""
    batch_size: int = 0
    """0 while there is one stage, which every size divides."""

    @cached_property
    def intermediates(self) -> frozenset[SSAValue]:
        """The tensors that one stage stores and another loads."""
        loaded = {tensor for stage in self.stages for tensor in stage.node.inputs}
        return frozenset(tensor for stage in self.stages for tensor in stage.node.results if tensor in loaded)

    @cached_property
    def batch_splits(self) -> list[BatchSplit]:
        """One for each stage. Empty if any stage has none."""
        splits = []
        for stage in reversed(self.stages):
            if (split := stage.find_batch_split(self.batch_size, self.intermediates)) is None:
                return []
            splits.append(split)
        return splits[::-1]

    @cached_property
    def points_per_element(self) -> list[int]:
        """For each stage, how many adjacent points share an element of an intermediate: 2 if complex, else 1."""
        return [
            1
            + any(
                access.tensor in self.intermediates and 0 < 2 * access.strides.get(axis, 0) == access.itemsize
                for access in stage.accesses.memory_accesses
                for axis in list(split.inner_extents)[-1:]
            )
            for stage, split in zip(self.stages, self.batch_splits, strict=True)
        ]

    @cached_property
    def bytes_per_batch(self) -> int:
        """The size of one batch element of the largest intermediate."""
        return max(map(bytes_of, self.intermediates)) // self.batch_size

    @cached_property
    def inputs(self) -> list[SSAValue]:
        loaded = (tensor for stage in self.stages for tensor in stage.node.inputs)
        return [tensor for tensor in dict.fromkeys(loaded) if tensor not in self.intermediates]

    @cached_property
    def outputs(self) -> list[SSAValue]:
        nodes = [stage.node for stage in self.stages]

        def is_live_out(tensor: SSAValue) -> bool:
            are_internal = (any(node.is_ancestor(use.operation) for node in nodes) for use in tensor.uses)
            return tensor not in self.intermediates or not all(are_internal)

        return [tensor for node in nodes for tensor in node.results if is_live_out(tensor)]

    @property
    def has_data_exchange(self) -> bool:
        """Whether points load what other points store. If not, fusion could have merged the nodes, and chose not to."""
        return any(size_of(tensor) > self.batch_size for tensor in self.intermediates)

    def is_profitable(self, target: Target) -> bool:
        if self.bytes_per_batch > target.shared_bytes or not self.batch_splits:
            return False
        instruction_count = max(
            split.inner_size * stage.accesses.dynamic_instructions
            for stage, split in zip(self.stages, self.batch_splits, strict=True)
        )
        return 2 * self.batch_size >= target.compute_unit_count or instruction_count <= LAUNCH_COST_INSTRUCTIONS


def _can_be_stage(op: Operation) -> bool:
    if not isinstance(op, fused.FusedOp) or op.reduction_axes or op.inits or op.first_shift:
        return False
    return all(store.parent_op() is op for store in op.iter_stores()) and not op.has_op(fused.ReductionAxesOp)


def _extend_chain(
    producers: Sequence[StageChain], last_stage: KernelStage, positions: dict[Operation, int], target: Target
) -> StageChain | None:
    """Returns `producers` and `last_stage` as one chain with the largest profitable batch size, if there is one."""
    stages = sorted((stage for chain in producers for stage in chain.stages), key=lambda stage: positions[stage.node])
    merged = StageChain((*stages, last_stage))
    max_tensor_count = target.max_parameters - RESERVED_PARAMETERS
    if len(merged.stages) > MAX_STAGES or len(merged.inputs) + len(merged.outputs) > max_tensor_count:
        return None
    loaded = [tensor for tensor in last_stage.node.inputs if tensor in merged.intermediates]
    max_batch_size = gcd(*(chain.batch_size for chain in producers), *map(size_of, loaded))
    leading_sizes = (size for tensor in loaded for size in accumulate(shape_of(tensor), mul, initial=1))
    batch_sizes = {gcd(max_batch_size, size) for size in leading_sizes}
    chains = (StageChain(merged.stages, batch_size) for batch_size in sorted(batch_sizes, reverse=True))
    return next((chain for chain in chains if chain.is_profitable(target)), None)


def find_chains(ops: Sequence[Operation], target: Target) -> Iterator[StageChain]:
    """Yields the chains among `ops` of one block. No other op uses a chain's results before its last stage."""
    positions = {op: position for position, op in enumerate(ops)}
    open_chains: dict[Operation | Block, StageChain] = {}
    for op in ops:
        owners = (value.owner for value in get_used_values(op))
        producers = list(dict.fromkeys(open_chains[owner] for owner in owners if owner in open_chains))
        for chain in producers:
            for stage in chain.stages:
                del open_chains[stage.node]
        if _can_be_stage(op):
            assert isinstance(op, fused.FusedOp)
            last_stage = KernelStage(op)
            attempts = ([producers] if len(producers) > 1 else []) + [[chain] for chain in producers]
            candidates = (_extend_chain(attempt, last_stage, positions, target) for attempt in attempts)
            extended = next(filter(None, candidates), StageChain((last_stage,)))
            open_chains.update((stage.node, extended) for stage in extended.stages)
        yield from (chain for chain in producers if chain.stages[0].node not in open_chains and chain.has_data_exchange)
    yield from (chain for chain in dict.fromkeys(open_chains.values()) if chain.has_data_exchange)
