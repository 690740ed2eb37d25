"""Schedules the sorts that are not decomposed: most sorts on a CPU, and long ones on a GPU."""

from collections.abc import Callable, Iterable
from functools import partial

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, i32
from xdsl.ir import Block, SSAValue

from gaia.dialects import opnode
from gaia.dialects.builder import Builder
from gaia.dialects.elements import tensor_type
from gaia.dialects.operation import erase_op
from gaia.dialects.target import Target
from gaia.passes.decomposition.sorting import SortingOp, has_custom_schedule
from gaia.passes.scheduling.common.sort_steps import SortStep
from gaia.passes.scheduling.cpu.bitonic_sort import BitonicSort
from gaia.passes.scheduling.cpu.radix_sort import CpuRadixSort
from gaia.passes.scheduling.driver import Scheduler
from gaia.passes.scheduling.gpu.radix_sort import RadixSort
from gaia.passes.scheduling.registry import KernelRegistry
from gaia.passes.sweeping import walk_outside_fused_bodies

type _SortEmitter = Callable[[SortingOp, Target], Iterable[SortStep]]


def schedule_gpu_sorts(scheduler: Scheduler) -> None:
    _schedule_sorts(scheduler, lambda sort, target: RadixSort(sort, target).iter_steps())


def schedule_cpu_sorts(scheduler: Scheduler) -> None:
    _schedule_sorts(scheduler, _emit_cpu_steps)


def _emit_cpu_steps(sort: SortingOp, target: Target) -> Iterable[SortStep]:
    if isinstance(sort, opnode.SortOp):
        return BitonicSort(sort, target).iter_steps()
    return CpuRadixSort(sort, target).iter_steps()


def _schedule_sorts(scheduler: Scheduler, emit_steps: _SortEmitter) -> None:
    for sort in [op for op in walk_outside_fused_bodies(scheduler.module) if isinstance(op, SortingOp)]:
        if has_custom_schedule(sort, scheduler.target):
            key = (sort.name, sort.input.type, sort.normalized_axis)
            steps = scheduler.registry.get_or_define(sort, key, partial(_define_kernels, sort, scheduler, emit_steps))
            _replace_with_calls(sort, steps, scheduler.registry)


def _define_kernels(sort: SortingOp, scheduler: Scheduler, emit_steps: _SortEmitter) -> list[tuple[str, SortStep]]:
    """Returns each step with the name of its kernel. Steps with the same body share a kernel."""
    names: dict[Block, str] = {}
    steps = []
    for step in emit_steps(sort, scheduler.target):
        if step.block not in names:
            names[step.block] = scheduler.registry.define_kernel(step.block, step.launch, len(step.outputs), [sort])
        steps.append((names[step.block], step))
    return steps


def _replace_with_calls(sort: SortingOp, steps: list[tuple[str, SortStep]], registry: KernelRegistry) -> None:
    assert sort.parent is not None
    builder = Builder(sort.parent, sort.location, insert_before=sort)
    tensors = {"keys": sort.input}
    for name, step in steps:
        inputs: list[SSAValue] = [
            *(builder.add_op(arith.ConstantOp(IntegerAttr(value, i32))).result for value in step.scalar_arguments),
            *(tensors[tensor_name] for tensor_name in step.inputs),
        ]
        inits = {0: inputs.pop()} if step.in_place else None
        result_types = [tensor_type(shape, dtype) for shape, dtype in step.outputs.values()]
        call = registry.emit_call(name, inputs, result_types, before=sort, inits=inits)
        tensors.update(zip(step.outputs, call.results, strict=True))
    sort.result.replace_all_uses_with(call.results[-1])
    erase_op(sort)
