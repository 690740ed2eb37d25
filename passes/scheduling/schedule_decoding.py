"""Schedules the named ops of an LLM decode step: GEMV, attention over a KV cache, and dequantization."""

from collections.abc import Callable, Hashable, Iterator

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from gaia.dialects import opnode
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.passes.decomposition.emitter import DecompositionEmitter
from gaia.passes.decomposition.llm_decode import decompose_unpack
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.scheduling.common.gemv_fusion import CompositeGroup, CompositeKernel, GemvFusionMatcher
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.cpu.gemv import build_vector_packing_node, emit_cpu_gemv
from gaia.passes.scheduling.cpu.kv_attention import emit_cpu_kv_attention
from gaia.passes.scheduling.decoding_support import has_decoding_schedule
from gaia.passes.scheduling.driver import Scheduler
from gaia.passes.scheduling.gpu.gemv import emit_gemv
from gaia.passes.scheduling.gpu.gemv_tiles import choose_gemv_config
from gaia.passes.scheduling.gpu.gemv_vectors import GemvVectors
from gaia.passes.scheduling.gpu.kv_attention import choose_kv_attention_config, emit_kv_attention


def schedule_gpu_decode_ops(scheduler: Scheduler) -> None:
    for op, matcher in _iter_decode_ops(scheduler):
        if isinstance(op, opnode.GemvOp):
            _schedule_gpu_gemv(op, matcher, scheduler)
        elif isinstance(op, opnode.AttendOp):
            _schedule_gpu_attention(op, matcher, scheduler)
        else:
            _schedule_unpack(op, matcher, scheduler)


def schedule_cpu_decode_ops(scheduler: Scheduler) -> None:
    for op, matcher in _iter_decode_ops(scheduler):
        if isinstance(op, opnode.GemvOp):
            if packing_node := build_vector_packing_node(op):
                _replace_vector(op, packing_node)
            _schedule_group(CompositeGroup(op), emit_cpu_gemv, matcher, scheduler)
        elif isinstance(op, opnode.AttendOp):
            _schedule_group(CompositeGroup(op), emit_cpu_kv_attention, matcher, scheduler)
        else:
            _schedule_unpack(op, matcher, scheduler)


def _iter_decode_ops(scheduler: Scheduler) -> Iterator[tuple[Operation, GemvFusionMatcher]]:
    """Yields each op to schedule, with the matcher of its block."""
    for block in get_host_blocks(scheduler.module):
        if named_ops := [op for op in block.ops if isinstance(op, opnode.NamedOp)]:
            matcher = GemvFusionMatcher(block, scheduler.target)
            yield from ((op, matcher) for op in named_ops if has_decoding_schedule(op, scheduler.target))


def _replace_vector(op: opnode.GemvOp, node: opnode.FusedOp) -> None:
    """Inserts `node` before `op`, and makes its result the vector operand."""
    Rewriter.insert_op(node, InsertPoint.before(op))
    op.operands[1] = node.results[0]


def _schedule_gpu_gemv(op: opnode.GemvOp, matcher: GemvFusionMatcher, scheduler: Scheduler) -> None:
    """A prologue puts vectors that fit into shared memory. Others are streamed, and split first if they need it."""
    target = scheduler.target
    vectors = GemvVectors.from_op(op)
    group = matcher.match_group(op)
    fits_shared_memory = vectors.can_fit_in_shared(target)
    prologue = group.prologue if fits_shared_memory else None
    if not prologue and (fits_shared_memory or vectors.needs_splitting):
        copy_node = vectors.build_copy_node(op.vector, NodeBuilder(op.location), should_split=not fits_shared_memory)
        _replace_vector(op, copy_node)
        prologue = copy_node if fits_shared_memory else None

    def emit_kernel(kernel: CompositeKernel) -> LaunchConfig:
        return emit_gemv(kernel, vectors, choose_gemv_config(op, vectors, target))

    _schedule_group(CompositeGroup(op, prologue, group.epilogues), emit_kernel, matcher, scheduler, variant=vectors)


def _schedule_gpu_attention(op: opnode.AttendOp, matcher: GemvFusionMatcher, scheduler: Scheduler) -> None:
    def emit_kernel(kernel: CompositeKernel) -> LaunchConfig:
        return emit_kv_attention(kernel, choose_kv_attention_config(op, scheduler.target))

    _schedule_group(CompositeGroup(op), emit_kernel, matcher, scheduler)


def _schedule_unpack(op: Operation, matcher: GemvFusionMatcher, scheduler: Scheduler) -> None:
    """Schedules the elementwise node that `op` decomposes into. That is built only once for each shape."""
    assert isinstance(op, opnode.UnpackOp)

    def emit_kernel(kernel: CompositeKernel) -> LaunchConfig:
        node = decompose_unpack(DecompositionEmitter(op, op.label, scheduler.target), op).owner
        assert isinstance(node, opnode.FusedOp)
        kernel.parameters[node.results[0]] = kernel.parameters[op.result]
        launch = scheduler.emit_kernel(kernel.make_node_builder(node))
        erase_op(node)
        return launch

    _schedule_group(CompositeGroup(op), emit_kernel, matcher, scheduler)


def _schedule_group(
    group: CompositeGroup,
    emit_kernel: Callable[[CompositeKernel], LaunchConfig],
    matcher: GemvFusionMatcher,
    scheduler: Scheduler,
    variant: Hashable = None,
) -> None:
    """Replaces `group` by a call. Groups with the same structure and the same `variant` share a kernel."""
    registry = scheduler.registry
    outputs = group.outputs

    def define_kernel() -> str:
        kernel = CompositeKernel(group, scheduler.target)
        return registry.define_kernel(kernel.block, emit_kernel(kernel), len(outputs), [group.op, *group.nodes])

    name = registry.get_or_define(group.op, (group.structural_key, variant), define_kernel)
    inits = {
        outputs.index(node.results[result_index]): init
        for node in group.nodes
        for result_index, init in node.inits_by_output.items()
    }
    call = registry.replace_with_call(
        name, group.members, group.inputs, outputs, inits=inits, location=group.op.location
    )
    matcher.op_positions[call] = matcher.op_positions[group.members[-1]]
