"""Schedules a scatter of wide rows as three kernels that need few atomic operations."""

from gaia.dialects.elements import dtype_of, shape_of, tensor_type
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode import FusedOp
from gaia.dialects.opnode.structural_key import compute_structural_key
from gaia.passes.scheduling.driver import Scheduler
from gaia.passes.scheduling.gpu.scatter_buckets import (
    BucketedScatter,
    emit_bucket_reduction_kernel,
    emit_overflow_kernel,
    emit_partition_kernel,
    match_bucketed_scatter,
)
from gaia.passes.sweeping import walk_outside_fused_bodies


def schedule_bucketed_scatters(scheduler: Scheduler) -> None:
    for node in [op for op in walk_outside_fused_bodies(scheduler.module) if isinstance(op, FusedOp)]:
        if scatter := match_bucketed_scatter(node, scheduler.target):
            _schedule_scatter(scatter, scheduler)


def _define_kernels(scatter: BucketedScatter, scheduler: Scheduler) -> list[str]:
    """Returns the names of the partition, bucket reduction and overflow kernels."""
    emitters = (emit_partition_kernel, emit_bucket_reduction_kernel, emit_overflow_kernel)
    output_counts = (len(scatter.scratch_types), 1, 1)
    names = []
    for emit_kernel, output_count in zip(emitters, output_counts, strict=True):
        kernel, launch = emit_kernel(scatter, scheduler.target)
        names.append(scheduler.registry.define_kernel(kernel.block, launch, output_count, [scatter.accesses.node]))
    return names


def _schedule_scatter(scatter: BucketedScatter, scheduler: Scheduler) -> None:
    registry = scheduler.registry
    node = scatter.accesses.node
    (init,) = node.inits
    initial_bytes = None if scatter.initial_value is None else scatter.initial_value.tobytes()
    key = (compute_structural_key(node), initial_bytes)
    partition, reduction, overflow = registry.get_or_define(node, key, lambda: _define_kernels(scatter, scheduler))

    scratch_types = [tensor_type(shape_of(buffer), dtype_of(buffer)) for buffer in scatter.scratch_types]
    bucket_sizes = scheduler.emit_zeros(shape_of(scratch_types[0]), dtype_of(scratch_types[0]), node)
    scratch = registry.emit_call(partition, node.inputs, scratch_types, before=node, inits={0: bucket_sizes}).results
    inputs = [*node.inputs, *scratch]
    # The bucket reduction writes a constant initial value itself, and then does not read `init`.
    inits = {0: init} if scatter.initial_value is None else None
    (reduced,) = registry.emit_call(reduction, inputs, [init.type], before=node, inits=inits).results
    registry.replace_with_call(overflow, [node], inputs, node.results, inits={0: reduced})
    if init.first_use is None and isinstance(init.owner, FusedOp):
        erase_op(init.owner)
