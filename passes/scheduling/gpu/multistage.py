"""Emits a chain of stages as one kernel. A stage's stores follow all its loads, so one buffer can serve every stage."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from gaia.dialects.elements import dtype_of, kind
from gaia.dialects.index import ZERO, Access, Index, less_than, linearize
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, KernelScope, LaunchConfig, TileBody
from gaia.passes.scheduling.common.multistage_matching import get_batch_stride
from gaia.passes.scheduling.gpu.multistage_plan import IntermediateBuffer, MultistagePlan, UnrolledAccess


class MultistageKernel(KernelScope):
    def __init__(self, plan: MultistagePlan) -> None:
        self.plan = plan
        chain = plan.chain
        super().__init__([*chain.inputs, *chain.outputs], chain.stages[-1].node.location, plan.target)
        self.buffers = {buffer: self.builder.allocate_shared([buffer.size], buffer.dtype) for buffer in plan.buffers}
        self.stored_values: dict[UnrolledAccess, Scalar] = {}


class MultistageBody(TileBody):
    """The body of one stage, at one of a thread's unrolled iterations."""

    def __init__(
        self, parent: MultistageKernel, stage_index: int, iteration: int, point: Index, first_batch: Index
    ) -> None:
        plan = parent.plan
        builder = parent.builder
        stage = plan.chain.stages[stage_index]
        kernel = KernelBuilder(stage.node, parent.target, parent, stage.accesses)
        layout = plan.config.make_layout(stage_index)
        batch_split = plan.chain.batch_splits[stage_index]
        batch_size = plan.chain.batch_size
        self.parent = parent
        self.iteration = iteration
        self.local_batch_index = builder.emit_iota(layout, -2)
        # Threads past the last batch element repeat it in their own memory, so only the results need a guard.
        self.batch_index = kernel.clamp_index(first_batch + self.local_batch_index, batch_size)
        self.batch_guard = less_than(first_batch + self.local_batch_index, batch_size)
        axis_indices = batch_split.compute_axis_indices(self.batch_index, point)
        super().__init__(kernel, {**dict.fromkeys(kernel.node.parallel_axes, ZERO), **axis_indices})
        self.guards = Access.of((), [less_than(point, batch_split.inner_size)]).guards
        self.shared_stores: list[tuple[fused.StoreOp, Access, Scalar]] = []

    def _locate_in_buffer(self, tensor: SSAValue, access: Access) -> tuple[SSAValue, list[Index]]:
        plan = self.parent.plan
        buffer, padding = plan.allocations[tensor]
        batch_stride = get_batch_stride(tensor, plan.chain.batch_size)
        element = linearize(access.indices, fused.get_indexed_shape(tensor)) - self.batch_index * batch_stride
        if kind(dtype_of(tensor)) == "c":
            return self.parent.buffers[buffer], [
                padding.compute_address(self.local_batch_index, element // 2),
                element % 2,
            ]
        return self.parent.buffers[buffer], [padding.compute_address(self.local_batch_index, element)]

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        builder = self.builder
        plan = self.parent.plan
        if op.source not in plan.chain.intermediates:
            return super().emit_load(op, access)
        if op.source in plan.allocations:
            return builder.emit_load(*self._locate_in_buffer(op.source, access), access.guards)
        if (source := plan.forwarded_loads.get((op, self.iteration))) is None:
            return builder.emit_literal(0, dtype_of(op.result))
        in_bounds = builder.emit_predicate(guard for guard in access.guards if guard not in self.guards)
        return in_bounds.select(self.parent.stored_values[source], 0)

    def flush_stores(self) -> None:
        """Emit the stores of results. Those of intermediates in shared memory wait for `flush_shared_stores`."""
        stores = self.pending_stores
        self.pending_stores = [
            (op, access.add_guards([self.batch_guard]), value)
            for op, access, value in stores
            if op.destination in self.parent.parameters
        ]
        super().flush_stores()
        self.parent.stored_values.update(((op, self.iteration), value) for op, _, value in stores)
        self.shared_stores += [store for store in stores if store[0].destination in self.parent.plan.allocations]

    def flush_shared_stores(self) -> None:
        for op, access, value in self.shared_stores:
            with self.builder.use_location(op.location):
                self.builder.emit_store(*self._locate_in_buffer(op.destination, access), value, access.guards)


def emit_multistage(kernel: MultistageKernel) -> LaunchConfig:
    plan = kernel.plan
    builder = kernel.builder
    config = kernel.plan.config
    workgroup_count = ceil_divide(plan.chain.batch_size, config.batches_per_workgroup)
    first_batch = builder.emit_workgroup_id(workgroup_count) * config.batches_per_workgroup
    written = set[IntermediateBuffer]()
    read = set[IntermediateBuffer]()

    def emit_barrier_if_pending(
        pending: set[IntermediateBuffer], tensors: Sequence[SSAValue]
    ) -> set[IntermediateBuffer]:
        """Return the buffers of `tensors`, after emitting a barrier if any of them is in `pending`."""
        buffers = {plan.allocations[tensor][0] for tensor in tensors if tensor in plan.allocations}
        if buffers & pending:
            builder.emit_barrier()
            written.clear()
            read.clear()
        return buffers

    for stage_index, stage in enumerate(plan.chain.stages):
        read.update(emit_barrier_if_pending(written, stage.node.inputs))
        points = plan.list_thread_points(stage_index, builder.emit_iota(config.make_layout(stage_index), -1))
        bodies = [
            MultistageBody(kernel, stage_index, iteration, point, first_batch) for iteration, point in enumerate(points)
        ]
        for body in bodies:
            body.emit_effects(stage.node.body.block.ops)
        for body in bodies:
            body.flush_stores()
        written.update(emit_barrier_if_pending(read, stage.node.results))
        for body in bodies:
            body.flush_shared_stores()
    return LaunchConfig(workgroup_count, config.threads_per_batch * config.batches_per_workgroup, config.occupancy)
