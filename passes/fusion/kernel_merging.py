"""Merges kernels with the same iteration space, so that values that they share stay in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from xdsl.ir import BlockArgument, Operation, SSAValue

from gaia.dialects.elements import HALF_DTYPES, dtype_of, size_of
from gaia.dialects.index import Index, Variable, delinearize, linearize
from gaia.dialects.index.solving import count_assignments, get_mixed_radix_terms, invert_index, variable_to_index
from gaia.dialects.opnode.fused import PrefixOp
from gaia.dialects.target import Target
from gaia.passes.fusion import costs
from gaia.passes.fusion.graph import FusionGraph, FusionGroup
from gaia.passes.fusion.iteration_space import split_axes
from gaia.passes.fusion.planned_kernel import FusionRoot, PlannedAccess, PlannedKernel, substitute_indices

KernelAxes = tuple[tuple[Variable, ...], tuple[Variable, ...]]
"""The parallel axes and the reduction axes."""

AxisMapping = Mapping[Variable, Index]
"""Each axis of the merged (source) kernel in terms of the axes of the destination kernel."""

_MAX_MERGE_ATTEMPTS = 3
"""How many axis mappings are tried for a pair of kernels, and how many earlier consumers of an input."""

_SPACE_MISMATCH_REASON = "their iteration spaces differ"


class KernelMerger:
    """Takes the kernels of a block in order, and merges each with earlier ones."""

    def __init__(self, kernels: Iterable[PlannedKernel], escaping_values: set[SSAValue], target: Target) -> None:
        self.escaping_values = escaping_values
        self.target = target
        self.graph = FusionGraph()
        self.kernel_by_group: dict[FusionGroup, PlannedKernel] = {}
        self.consumers: dict[SSAValue, list[FusionRoot]] = defaultdict(list)
        self.rejection_reasons: dict[tuple[FusionRoot, SSAValue], str] = {}
        """Why a root is not in the kernel that stores one of its inputs."""
        self._sibling_candidates: dict[tuple[SSAValue, bool], list[Operation]] = defaultdict(list)
        for root in (root for kernel in kernels for root in kernel.roots):
            for tensor in root.inputs:
                self.consumers[tensor].append(root)

    def add_kernel(self, kernel: PlannedKernel) -> None:
        (root,) = kernel.roots
        node = root.member.node
        group_by_op = self.graph.group_by_op
        split_axes(kernel)
        shareable = self._get_shareable_inputs(kernel)
        self.kernel_by_group[self.graph.add_op(node, [*root.inputs, *root.inits])] = kernel
        produced = [tensor for tensor in root.inputs if group_by_op.get(tensor.owner) in self.kernel_by_group]
        for tensor in sorted(produced, key=lambda tensor: -group_by_op[tensor.owner].level):
            if reason := self._try_merge(group_by_op[tensor.owner], group_by_op[node]):
                self.rejection_reasons[root, tensor] = reason
        for tensor in dict.fromkeys(shareable):
            siblings = self._sibling_candidates[tensor, root.member.is_matmul]
            for sibling in reversed(siblings[-_MAX_MERGE_ATTEMPTS:]):
                self._try_merge(group_by_op[sibling], group_by_op[node])
            siblings.append(node)

    def _get_shareable_inputs(self, kernel: PlannedKernel) -> list[SSAValue]:
        """Return the inputs for which `kernel` should merge with other kernels that load them."""
        if not kernel.matmul_count:
            return [
                load.tensor for load in kernel.loads if kernel.uses_all_axes(load.address) and size_of(load.tensor) > 1
            ]
        # Merging matmuls saves only a launch. Those of attention, with a small K or computed weights, stay apart.
        operands = [load.tensor for load in _get_operand_loads(kernel)]
        on_tensor_cores = self.target.has_tensor_cores and all(dtype_of(operand) in HALF_DTYPES for operand in operands)
        if (
            not on_tensor_cores
            or kernel.iteration_count > costs.LAUNCH_BOUND_MATMUL_MACS
            or count_assignments(kernel.reduction_axes) <= costs.MAX_SMALL_K
        ):
            return []
        return [
            operand
            for operand in operands
            if all(other is operand or isinstance(other, BlockArgument) for other in operands)
        ]

    def get_stored_outputs(self, roots: Sequence[FusionRoot]) -> list[SSAValue]:
        """The results of `roots` that must reach memory, if they are one kernel."""
        root_set = set(roots)
        return [
            output
            for root in roots
            for output in root.outputs
            if output in self.escaping_values
            or not self.consumers[output]
            or not root_set.issuperset(self.consumers[output])
        ]

    def _try_merge(self, earlier: FusionGroup, later: FusionGroup) -> str | None:
        """Merge two groups and return None, or return the reason not to."""
        if earlier is later:
            return None
        destination = self.kernel_by_group[earlier]
        source = self.kernel_by_group[later]
        if source.reduction_axes and not destination.reduction_axes:
            destination, source = source, destination
        if reason := self._find_legality_rejection(destination, source):
            return reason
        if self.graph.would_create_cycle(earlier, later):
            return "another kernel must run between the two"
        reason = _SPACE_MISMATCH_REASON
        for mapping in islice(_iter_axis_mappings(destination, source), _MAX_MERGE_ATTEMPTS):
            if not (reason := self._find_mapping_rejection(destination, source, mapping)):
                destination.merge_kernel(source, mapping)
                if any(index.depth for index in mapping.values()):
                    split_axes(destination)
                del self.kernel_by_group[earlier], self.kernel_by_group[later]
                self.kernel_by_group[self.graph.merge_groups(earlier, later)] = destination
                break
        return reason

    def _find_legality_rejection(self, destination: PlannedKernel, source: PlannedKernel) -> str | None:
        parallel_size = count_assignments(destination.parallel_axes)
        if source.reduction_axes:
            has_same_reduction = count_assignments(source.reduction_axes) == count_assignments(
                destination.reduction_axes
            )
            has_same_space = has_same_reduction and count_assignments(source.parallel_axes) == parallel_size
        else:
            has_same_space = source.iteration_count in (destination.iteration_count, parallel_size)
        if not has_same_space:
            return _SPACE_MISMATCH_REASON
        if destination.op_count + source.op_count > costs.MAX_BODY_OPS:
            return "the kernel would have too many ops"
        roots = destination.roots + source.roots
        outputs = {output for root in roots for output in root.outputs}
        if any(init in outputs for root in roots for init in root.inits):
            return "one updates part of what the other stores"
        inputs = {tensor for root in roots for tensor in root.inputs if tensor not in outputs}
        if len(inputs) + len(self.get_stored_outputs(roots)) > costs.get_parameter_limit(self.target):
            return "the kernel would have too many parameters"
        return None

    def _find_mapping_rejection(
        self, destination: PlannedKernel, source: PlannedKernel, mapping: AxisMapping
    ) -> str | None:
        accesses = source.loads + source.stores
        addresses = {access: access.address for access in destination.loads + destination.stores}
        addresses.update(
            zip(accesses, substitute_indices([access.address for access in accesses], mapping), strict=True)
        )
        forwarded = _pair_loads_with_stores(destination, source) + _pair_loads_with_stores(source, destination)
        if not all(_can_forward_store(load, stores, addresses) for load, stores in forwarded):
            return "it is not read at the point that stores it"
        if not destination.reduction_axes or source.iteration_count != destination.iteration_count:
            return None
        if destination.matmul_count or source.matmul_count:
            max_matmuls = 2 if forwarded else costs.MAX_SIBLING_MATMULS
            can_share = destination.matmul_count + source.matmul_count <= max_matmuls and _has_common_operand(
                destination, source, addresses
            )
            return None if can_share else "a contraction takes only an elementwise epilogue"
        source_stores = (store for root in source.roots for store in root.member.node.iter_stores())
        if not source.reduction_axes and any(store.combiner for store in source_stores):
            return "a scatter cannot vary along reduction axes"
        if source.has_reduction_op(PrefixOp):
            scan_position = _linearize_axes(source.reduction_axes).substitute(mapping)
            if scan_position is not _linearize_axes(destination.reduction_axes):
                return "they traverse the reduction axes in different orders"
        return self._find_cost_rejection(destination, source, addresses)

    def _find_cost_rejection(
        self, destination: PlannedKernel, source: PlannedKernel, addresses: dict[PlannedAccess, Index]
    ) -> str | None:
        """Return why merging is slower, if it is, for two kernels that both iterate over the reduction axes."""
        weight = costs.get_element_weight(destination.instruction_count + source.instruction_count)
        if destination.iteration_count * weight <= costs.LONG_REDUCTION_ELEMENTS:
            return None
        destination_contiguity = destination.classify_contiguity(
            access.address for access in destination.loads + destination.stores
        )
        source_contiguity = destination.classify_contiguity(
            addresses[access] for access in source.loads + source.stores
        )
        if (
            destination_contiguity
            and not destination_contiguity.issuperset(source_contiguity)
            and destination.iteration_count > costs.LONG_REDUCTION_ELEMENTS
        ):
            return "one is contiguous along the reduction axes, and the other along the parallel axes"
        rows_per_workgroup = destination.rows_per_workgroup
        if (
            count_assignments(destination.parallel_axes) >= rows_per_workgroup * self.target.compute_unit_count
            or count_assignments(destination.reduction_axes) * rows_per_workgroup * weight
            <= costs.LONG_REDUCTION_ELEMENTS
        ):
            return None
        # `split-reductions` spreads consecutive reductions over the device, but not a scan among them.
        has_scan = source.reduction_axes and (
            destination.has_reduction_op(PrefixOp) or source.has_reduction_op(PrefixOp)
        )
        return "a scan among so few, long reductions would leave the device idle" if has_scan else None


def _linearize_axes(axes: Sequence[Variable]) -> Index:
    return linearize(list(map(variable_to_index, axes)), [axis.extent for axis in axes])


def _pair_loads_with_stores(
    consumer: PlannedKernel, producer: PlannedKernel
) -> list[tuple[PlannedAccess, list[PlannedAccess]]]:
    """The consumer's loads of the producer's results, each with the stores of that result."""
    stores: dict[SSAValue, list[PlannedAccess]] = {output: [] for root in producer.roots for output in root.outputs}
    for store in producer.stores:
        stores.get(store.tensor, []).append(store)
    return [(load, stores[load.tensor]) for load in consumer.loads if load.tensor in stores]


def _can_forward_store(
    load: PlannedAccess, stores: Sequence[PlannedAccess], addresses: dict[PlannedAccess, Index]
) -> bool:
    has_same_address = any(addresses[store] is addresses[load] for store in stores)
    return has_same_address and stores[0].root.member.is_stored_once(load.tensor)


def _iter_axis_mappings(destination: PlannedKernel, source: PlannedKernel) -> Iterator[AxisMapping]:
    """Yield bijections between the iteration spaces under which two accesses to one tensor coincide."""
    addresses: dict[SSAValue, dict[Index, None]] = defaultdict(dict)
    for access in destination.stores + destination.loads:
        addresses[access.tensor][access.address] = None
    pairs = {
        (address, access.address): None
        for access in source.stores + source.loads
        for address in addresses.get(access.tensor, ())
    }
    spaces = [(tuple(kernel.parallel_axes), tuple(kernel.reduction_axes)) for kernel in (destination, source)]
    seen: list[AxisMapping] = []
    for destination_address, source_address in sorted(pairs, key=lambda pair: -count_assignments(pair[0].variables)):
        mapping = _solve_axis_mapping(spaces[0], spaces[1], destination_address, source_address)
        if mapping is not None and mapping not in seen:
            seen.append(mapping)
            yield mapping


@lru_cache(maxsize=1024)
def _solve_axis_mapping(
    destination: KernelAxes, source: KernelAxes, destination_address: Index, source_address: Index
) -> AxisMapping | None:
    """Equating the addresses determines the axes that they use. The other axes are paired in row-major order."""
    source_parallel, source_reduction = source
    destination_parallel, destination_reduction = destination
    if source_reduction:
        axis_groups = list(zip(source, destination, strict=True))
    elif count_assignments(source_parallel) == count_assignments(destination_parallel):
        axis_groups = [(source_parallel, destination_parallel)]
    else:
        axis_groups = [(source_parallel, destination_parallel + destination_reduction)]
    solution = invert_index(source_address, destination_address)
    if solution is None or get_mixed_radix_terms(destination_address) is None:
        return None
    mapping, guards = solution
    if guards or count_assignments(destination_address.variables) != count_assignments(source_address.variables):
        return None
    for source_axes, destination_axes in axis_groups:
        unmapped_axes = [axis for axis in source_axes if axis not in source_address.variables]
        free_axes = [axis for axis in destination_axes if axis not in destination_address.variables]
        if count_assignments(unmapped_axes) != count_assignments(free_axes):
            return None
        indices = delinearize(_linearize_axes(free_axes), [axis.extent for axis in unmapped_axes])
        mapping.update(zip(unmapped_axes, indices, strict=True))
        if not all(mapping[axis].variables.issubset(destination_axes) for axis in source_axes):
            return None
    return mapping if source_address.variables.issubset(source_parallel + source_reduction) else None


def _get_operand_loads(matmul: PlannedKernel) -> list[PlannedAccess]:
    return [load for load in matmul.loads if not load.address.variables.isdisjoint(matmul.reduction_axes)]


def _has_common_operand(
    destination: PlannedKernel, source: PlannedKernel, addresses: dict[PlannedAccess, Index]
) -> bool:
    """Whether both kernels are matmuls with a common operand and the same M and N axes."""
    if not (destination.matmul_count and source.matmul_count):
        return False
    destination_operands, source_operands = (
        {(load.tensor, addresses[load]) for load in _get_operand_loads(kernel)} for kernel in (destination, source)
    )
    destination_mn_axes, source_mn_axes = (
        {index.variables.intersection(destination.parallel_axes) for _, index in operands}
        for operands in (destination_operands, source_operands)
    )
    return destination_mn_axes == source_mn_axes and not destination_operands.isdisjoint(source_operands)
