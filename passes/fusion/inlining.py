"""Chooses the producers that are recomputed where they are loaded. Every other node becomes the root of a kernel.

Consumers are decided before their producers, so each choice sees every point at which the producer would run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from xdsl.ir import SSAValue

from gaia.dialects.elements import bytes_of, dtype_of, kind
from gaia.dialects.index import Access
from gaia.dialects.index.solving import count_assignments
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.fused import get_indexed_shape
from gaia.dialects.target import Target
from gaia.passes.fusion import costs
from gaia.passes.fusion.inline_sites import (
    InlineSite,
    PendingLoad,
    SymbolBindings,
    collect_sites,
    count_evaluations,
    covers_all_checks,
    find_legality_rejection,
    has_gather,
    is_epilogue,
)
from gaia.passes.fusion.member import FusionMember, bind_access
from gaia.passes.fusion.planned_kernel import FusionRoot, PlannedAccess, PlannedKernel, compute_flat_address

_MAX_GENERATOR_INSTRUCTIONS = 8
"""A generator computes its elements from their indices and at most one scalar. One this cheap is always inlined."""

_MAX_SCALAR_BYTES = 8
_MIN_GENERATOR_ELEMENTS = 64
_MAX_DEQUANTIZE_INSTRUCTIONS = 48


class ProducerInliner:
    def __init__(self, members: Sequence[FusionMember], escaping_values: set[SSAValue], target: Target) -> None:
        """`escaping_values` are those with a use other than a load in one of `members`."""
        self.members = members
        self.escaping_values = escaping_values
        self.target = target
        self.producers: dict[SSAValue, FusionMember] = {
            result: member for member in members for result in member.node.results
        }
        self.pending_loads: dict[FusionMember, dict[PlannedKernel, list[PendingLoad]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self.variable_ids: dict[PlannedKernel, Iterator[int]] = defaultdict(count)
        self.rejection_reasons: dict[FusionMember, str] = {}
        """Why a member is stored for some consumer."""
        self.footprint_bytes: dict[SSAValue, int] = {}
        """The traffic for reading all of a value. A broadcast takes little, and a constant none."""
        self.source_bytes: dict[SSAValue, int] = {}
        """For the result of a chain of maps, the size of the chain's inputs, if that is smaller."""
        self.pairwise_reductions: set[FusionMember] = set()
        """The reductions whose results are much larger than their inputs, such as pairwise distances."""
        self.trivial_members: set[FusionMember] = set()
        """Views and generators, which are inlined wherever that is legal."""
        self.reduction_dependents: set[FusionMember | None] = set()
        for member in members:
            self._classify_member(member)

    def plan_kernels(self) -> list[PlannedKernel]:
        """Return one kernel for each root, in program order."""
        return list(filter(None, map(self._plan_member, reversed(self.members))))[::-1]

    def _classify_member(self, member: FusionMember) -> None:
        summary = member.summary
        outputs = member.node.results
        sources = {op.source for op, _ in summary.loads}
        if member.reduction_ops or any(self.producers.get(source) in self.reduction_dependents for source in sources):
            self.reduction_dependents.add(member)
        source_bytes = sum(self.source_bytes.get(source, self._get_footprint(source)) for source in sources)
        if member.reduction_ops and costs.MIN_PAIRWISE_SIZE_RATIO * source_bytes <= bytes_of(outputs[0]):
            self.pairwise_reductions.add(member)
        if member.inits or member.reduction_ops or member.checks:
            return
        self.source_bytes.update({output: min(source_bytes, bytes_of(output)) for output in outputs})
        loaded = [op.source for op, _ in summary.loads if self._get_footprint(op.source)]
        store_count = sum(map(len, member.stores.values()))
        is_view = summary.is_data_movement and len(set(loaded)) <= 1 and len(loaded) <= store_count
        is_narrowing = any(dtype_of(tensor).itemsize > dtype_of(outputs[0]).itemsize for tensor in loaded)
        # A mask such as `arange(n) <= length` is a generator too, and its consumer may skip work if it sees its form.
        loads_one_scalar = len(loaded) == 1 and self._get_footprint(loaded[0]) <= _MAX_SCALAR_BYTES
        is_generator = not loaded or (loads_one_scalar and member.iteration_count >= _MIN_GENERATOR_ELEMENTS)
        if (is_view and not is_narrowing) or (
            is_generator and summary.instruction_count <= _MAX_GENERATOR_INSTRUCTIONS
        ):
            self.trivial_members.add(member)
            loaded_bytes = sum(map(self._get_footprint, set(loaded)))
            self.footprint_bytes.update({output: min(loaded_bytes, bytes_of(output)) for output in outputs})

    def _get_footprint(self, value: SSAValue) -> int:
        if value not in self.footprint_bytes:
            self.footprint_bytes[value] = 0 if fused.find_dynamic_size(value) else bytes_of(value)
        return self.footprint_bytes[value]

    def _plan_member(self, member: FusionMember) -> PlannedKernel | None:
        consumers = self.pending_loads.pop(member, {})
        stored_outputs: set[SSAValue] = {output for output in member.node.results if output in self.escaping_values}
        sites = self._choose_inline_sites(member, consumers, bool(stored_outputs)) if consumers else {}
        for kernel, loads in consumers.items():
            root = kernel.roots[0]
            if kernel in sites:
                root.inlined_members[member] = None
                root.op_count -= len(loads)
                for load in loads:
                    root.inputs.pop(load.tensor, None)
                self._record_sites(kernel, member, sites[kernel])
            else:
                for load in loads:
                    stored_outputs.add(load.tensor)
                    self._record_load(kernel, load.tensor, load.access)
        if member.checks and not consumers and not stored_outputs:
            stored_outputs.update(member.node.results)
        if not stored_outputs and (consumers or not member.checks):
            return None
        return self._create_kernel(member, [output for output in member.node.results if output in stored_outputs])

    def _create_kernel(self, member: FusionMember, outputs: list[SSAValue]) -> PlannedKernel:
        root = FusionRoot(member, member.axes, outputs)
        kernel = PlannedKernel(root)
        self.escaping_values.update(root.inits)
        self._record_sites(kernel, member, [InlineSite(Access(member.axes), member.get_backward_slice(outputs))])
        return kernel

    def _record_sites(self, kernel: PlannedKernel, member: FusionMember, sites: Sequence[InlineSite]) -> None:
        """Add the ops, guards and accesses of `member` at `sites` to `kernel`."""
        root = kernel.roots[0]
        for site in sites:
            summary = member.summarize_slice(site.slice_mask)
            guards = site.point.guards
            symbols = SymbolBindings(member, site.point.indices, self.variable_ids[kernel])
            root.op_count += summary.op_count
            root.instruction_count += summary.instruction_count * site.trip_count
            is_costly = member.reduction_ops or summary.instruction_count > _MAX_GENERATOR_INSTRUCTIONS
            if member is not root.member and is_costly:
                kernel.recompute_points.append(site.point.indices)
            kernel.guards.update(dict.fromkeys(guards))
            for op, trip_count in summary.accesses:
                if type(op) is fused.StoreOp and member is not root.member:
                    continue
                access = bind_access(op, symbols)
                kernel.guards.update(dict.fromkeys(access.guards))
                if type(op) is fused.StoreOp:
                    output = op.destination
                    address = compute_flat_address(access.indices, get_indexed_shape(output))
                    kernel.stores.append(PlannedAccess(root, output, address))
                elif type(op) is not fused.LoadOp:
                    kernel.index_values.update(dict.fromkeys(access.indices))
                elif not (access := access.add_guards(guards)).is_unreachable:
                    root.inputs[op.source] = None
                    if (producer := self.producers.get(op.source)) is None:
                        self._record_load(kernel, op.source, access)
                    else:
                        load = PendingLoad(op.source, access, site.trip_count * trip_count, site.inline_depth + 1)
                        self.pending_loads[producer][kernel].append(load)

    def _record_load(self, kernel: PlannedKernel, tensor: SSAValue, access: Access) -> None:
        address = compute_flat_address(access.indices, get_indexed_shape(tensor))
        kernel.loads.append(PlannedAccess(kernel.roots[0], tensor, address))

    def _choose_inline_sites(
        self, member: FusionMember, consumers: dict[PlannedKernel, list[PendingLoad]], escapes: bool
    ) -> dict[PlannedKernel, list[InlineSite]]:
        """Return the kernels that recompute `member`, each with the sites at which it does."""
        is_trivial = member in self.trivial_members
        is_pairwise = member in self.pairwise_reductions
        max_length = costs.MAX_PAIRWISE_REDUCTION_LENGTH if is_pairwise else costs.MAX_SERIAL_REDUCTION_LENGTH
        reason = find_legality_rejection(member, consumers, max_length)
        if reason is None and escapes and not is_trivial:
            reason = "it is also used outside the kernels"
        chosen_sites: dict[PlannedKernel, list[InlineSite]] = {}
        for kernel, loads in consumers.items() if reason is None else ():
            sites = collect_sites(member, loads)
            if rejection := self._find_kernel_rejection(kernel, member, loads, sites):
                reason = rejection
            else:
                chosen_sites[kernel] = sites
        if not is_trivial and reason is None:
            reason = self._find_cost_rejection(member, consumers, chosen_sites)
        if reason is not None:
            self.rejection_reasons[member] = reason
        return chosen_sites if is_trivial or reason is None else {}

    def _find_kernel_rejection(
        self, kernel: PlannedKernel, member: FusionMember, loads: Sequence[PendingLoad], sites: Sequence[InlineSite]
    ) -> str | None:
        root = kernel.roots[0]
        for site in sites:
            index_depth = max((index.depth for index in site.point.indices + site.point.guards), default=0)
            if index_depth > costs.MAX_INDEX_DEPTH or site.inline_depth > costs.MAX_INLINE_DEPTH:
                return "recomputing it would nest too deeply"
        if any(site.trip_count >= costs.GATHER_TRIP_COUNT_LIMIT for site in sites) and has_gather(member):
            return "it is a gather, which a loop would repeat"
        added_ops = sum(member.summarize_slice(site.slice_mask).op_count for site in sites) - len(loads)
        slack = costs.MAX_BODY_OPS // 2 if member in self.trivial_members else 0
        if added_ops > 0 and root.op_count + added_ops > costs.MAX_BODY_OPS + slack:
            return "the consumer would have too many ops"
        inputs = {
            op.source
            for site in sites
            for op, _ in member.summarize_slice(site.slice_mask).loads
            if op.source not in root.inputs
        }
        added_parameters = len(inputs) - len({load.tensor for load in loads})
        if added_parameters > 0 and len(root.inputs) + len(root.outputs) + added_parameters > costs.get_parameter_limit(
            self.target
        ):
            return "the consumer would have too many parameters"
        if root.member.is_matmul and member not in self.trivial_members and not self._is_cheap_dequantization(member):
            depends_on_k = (not set(kernel.reduction_axes).isdisjoint(load.access.variables) for load in loads)
            return "a contraction takes only views as operands" if any(depends_on_k) else None
        return None

    def _is_cheap_dequantization(self, member: FusionMember) -> bool:
        """Whether `member` cheaply unpacks integers that are smaller than its result."""
        summary = member.summary
        sources = {op.source for op, _ in summary.loads}
        is_packed = any(kind(dtype_of(source)) in "iu" for source in sources)
        is_smaller = sum(map(self._get_footprint, sources)) < min(map(bytes_of, member.node.results))
        return (
            is_packed
            and is_smaller
            and summary.instruction_count <= _MAX_DEQUANTIZE_INSTRUCTIONS
            and not (member.checks or member.reduction_ops)
        )

    def _find_cost_rejection(
        self,
        member: FusionMember,
        consumers: dict[PlannedKernel, list[PendingLoad]],
        sites: dict[PlannedKernel, list[InlineSite]],
    ) -> str | None:
        all_sites = [(kernel, site) for kernel, kernel_sites in sites.items() for site in kernel_sites]
        if member.checks and not any(covers_all_checks(member, site) for _, site in all_sites):
            return "its consumers would not check all of its indices"
        if member.reduction_ops:
            if len(all_sites) > 1 and member not in self.pairwise_reductions:
                return "a reduction is not recomputed"
            if len(all_sites) == 1 and is_epilogue(*all_sites[0]):
                return "its consumer can be its epilogue"
        slice_mask = member.get_backward_slice([load.tensor for loads in consumers.values() for load in loads])
        saved_cost = self._estimate_saved_bytes(member, slice_mask, consumers) * costs.INSTRUCTIONS_PER_BYTE
        if saved_cost <= 0:
            return "its inputs are larger than it is"
        evaluations = {
            kernel: [count_evaluations(kernel, member, site) for site in kernel_sites]
            for kernel, kernel_sites in sites.items()
        }
        if len(all_sites) == 1 and evaluations[all_sites[0][0]][0] <= member.iteration_count:
            return None
        extra_cost = sum(
            self._estimate_recompute_cost(member, kernel_sites, evaluations[kernel])
            for kernel, kernel_sites in sites.items()
        )
        extra_cost -= self._estimate_recompute_cost(
            member, [InlineSite(Access(member.axes), slice_mask)], [member.iteration_count]
        )
        inlined_ops = sum(member.summarize_slice(site.slice_mask).op_count for _, site in all_sites)
        duplicated_ops = inlined_ops - member.summarize_slice(slice_mask).op_count
        # The consumer of a reduction usually merges into its kernel, so storing its result takes no extra launch.
        if member not in self.reduction_dependents and duplicated_ops <= costs.MAX_DUPLICATED_OPS:
            saved_cost += costs.LAUNCH_INSTRUCTIONS
        return "recomputing it costs more than storing it" if extra_cost > saved_cost else None

    def _estimate_recompute_cost(
        self, member: FusionMember, sites: Sequence[InlineSite], evaluations: Sequence[int]
    ) -> int:
        """Return the instructions beyond one load of the result per evaluation. Sites share their common loads."""
        total = 0
        seen_loads = set[tuple[SSAValue, Access]]()
        variable_ids = count()
        for site, evaluation_count in zip(sites, evaluations, strict=True):
            summary = member.summarize_slice(site.slice_mask)
            symbols = SymbolBindings(member, site.point.indices, variable_ids)
            loads = {
                self._resolve_view(
                    op.source, bind_access(op, symbols).add_guards(site.point.guards), variable_ids
                ): trip_count
                for op, trip_count in summary.loads
                if self._get_footprint(op.source)
            }
            load_cost = sum(
                trips * (costs.LOAD_INSTRUCTIONS + len(load[1].guards))
                for load, trips in loads.items()
                if load not in seen_loads
            )
            total += evaluation_count * (summary.instruction_count + max(load_cost - costs.LOAD_INSTRUCTIONS, 0))
            seen_loads.update(loads)
        return total

    def _resolve_view(self, tensor: SSAValue, access: Access, variable_ids: Iterator[int]) -> tuple[SSAValue, Access]:
        """Return the underlying tensor and access if `tensor` is a plain view, such as a shift of a stencil."""
        view = self.producers.get(tensor)
        if view is None or view not in self.trivial_members or len(view.summary.loads) != 1:
            return tensor, access
        inverses = view.invert_stores(tensor)
        ((load, _),) = view.summary.loads
        if not inverses:
            return tensor, access
        symbols = SymbolBindings(view, inverses[0].get_source_point(access.indices).indices, variable_ids)
        return load.source, bind_access(load, symbols).add_guards(access.guards)

    def _estimate_saved_bytes(
        self, member: FusionMember, used_slice: int, consumers: dict[PlannedKernel, list[PendingLoad]]
    ) -> int:
        def count_input_bytes(slice_mask: int) -> int:
            load_counts: dict[SSAValue, int] = defaultdict(int)
            for op, trip_count in member.summarize_slice(slice_mask).loads:
                load_counts[op.source] += count_assignments(op.access.data.variables) * trip_count
            if member in self.pairwise_reductions:
                return sum(self.source_bytes.get(source, self._get_footprint(source)) for source in load_counts)
            return sum(
                min(self._get_footprint(source), load_count * dtype_of(source).itemsize)
                for source, load_count in load_counts.items()
            )

        tensors = [{load.tensor for load in loads} for loads in consumers.values()]
        stored_bytes = sum(map(bytes_of, set().union(*tensors)))
        reloaded_bytes = sorted(sum(map(bytes_of, loaded)) for loaded in tensors)
        if len(consumers) == 1:
            return stored_bytes + reloaded_bytes[0]
        # If the result is stored, one consumer can usually merge into its kernel, and so reloads nothing.
        input_bytes = sum(count_input_bytes(member.get_backward_slice(list(loaded))) for loaded in tensors)
        return count_input_bytes(used_slice) + stored_bytes + sum(reloaded_bytes[:-1]) - input_bytes
