"""`overlap-launches`: programmatic dependent launch, which hides the launch latency between consecutive kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, pairwise, takewhile
from math import prod

from xdsl.context import Context
from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import MemRefType, ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from gaia.dialects import domain, kernel
from gaia.dialects.builder import get_constant
from gaia.dialects.kernel import matrix
from gaia.dialects.kernel.host import OverlapOp, find_dependent_branch, uses_arguments
from gaia.dialects.kernel.memory import LoadOp, PrefetchOp
from gaia.dialects.kernel.values import get_lane_count
from gaia.dialects.operation import as_attribute, get_int
from gaia.dialects.program import get_host_functions
from gaia.dialects.target import Target, get_target

LONG_KERNEL_INSTRUCTIONS = 8192
"""From this many instructions in one thread, the launch latency is negligible."""

DEFAULT_TRIP_COUNT = 64
"""The assumed trip count of a loop with a dynamic bound."""

THREADS_PER_COMPUTE_UNIT = 2048


def _find_unwritten_operands(host: func.FuncOp, kernels: dict[str, kernel.FuncOp]) -> Iterator[tuple[str, set[int]]]:
    """Yield each launch's kernel name, and the indices of its operands that are arguments with no earlier writer."""
    is_straight_line = not any(op.regions for op in host.body.ops)
    unwritten: set[SSAValue] = {
        argument for argument in host.args if is_straight_line and isinstance(argument.type, MemRefType)
    }
    is_first = True
    for op in host.body.walk():
        if isinstance(op, domain.LaunchOp) and (name := op.callee.root_reference.data) in kernels:
            unwritten.difference_update(op.operands[parameter.index] for parameter in kernels[name].output_parameters)
            yield name, {index for index, operand in enumerate(op.operands) if operand in unwritten and not is_first}
            is_first = False
        elif isinstance(op, memref.CopyOp):
            unwritten.discard(op.destination)
        elif not isinstance(op, func.ReturnOp):
            unwritten.difference_update(op.operands)


def _insert_grid_dependency_wait(function: kernel.FuncOp, unwritten_indices: set[int]) -> OverlapOp | None:
    """Insert the wait before the first use of a parameter that an earlier kernel may write, and return it.

    The loads that directly follow it are hoisted above it, if they read the parameters at `unwritten_indices`.
    """
    block = function.body.block
    unwritten = {function.parameters[index] for index in unwritten_indices}
    if not any(map(uses_arguments, block.ops)):
        return None
    first_use = next((op for op in block.ops if uses_arguments(op, unwritten)), None)
    if first_use and (branch := find_dependent_branch(first_use, unwritten)):
        block = branch
        first_use = next(op for op in branch.ops if uses_arguments(op, unwritten))
    wait = OverlapOp.of(what="await_earlier", location=function.location)
    if first_use:
        block.insert_op_before(wait, first_use)
    else:
        block.add_op(wait)
    following = list(dropwhile(lambda op: op is not wait, block.ops))[1:]
    candidates = list(takewhile(lambda op: op.has_trait(Pure) or isinstance(op, LoadOp | PrefetchOp), following))
    unhoisted: set[Operation] = set()
    for op in candidates if unwritten else ():
        is_independent = not isinstance(op, LoadOp) or (isinstance(op.buffer, BlockArgument) and op.buffer in unwritten)
        if is_independent and unhoisted.isdisjoint(operand.owner for operand in op.operands):
            op.detach()
            block.insert_op_before(op, wait)
        else:
            unhoisted.add(op)
    return wait


def _estimate_instruction_count(block: Block) -> int:
    """Return the approximate dynamic instruction count of one thread."""
    total = 0
    for op in block.ops:
        bound = get_constant(op.ub) if isinstance(op, scf.ForOp) else None
        default_count = DEFAULT_TRIP_COUNT if isinstance(op, scf.ForOp | scf.WhileOp) else 1
        trip_count = default_count if bound is None else int(bound)
        body_count = sum(_estimate_instruction_count(child) for region in op.regions for child in region.blocks)
        total += trip_count * body_count if op.regions else max(map(get_lane_count, op.results), default=1)
    return total


def _reads_operands_once(function: kernel.FuncOp) -> bool:
    """Return whether the MMAs take fragments built in registers and not by `ldmatrix`, as in an LLM decode step."""
    op_classes = {type(op) for op in function.walk()}
    return matrix.MmaOp in op_classes and matrix.LoadMatrixOp not in op_classes


def _is_long_single_wave(function: kernel.FuncOp, target: Target) -> bool:
    """Return whether an early launch would slow `function` by distributing its workgroups unevenly.

    Workgroups that start early go to whichever SMs have free resources. In a single wave nothing rebalances them, so
    the most loaded SM sets the time. That does not apply to a memory-bound kernel: one that prefetches, or that streams
    its operands through tensor cores once.
    """
    is_single_wave = (
        prod(function.grid_shape) * function.thread_count <= target.compute_unit_count * THREADS_PER_COMPUTE_UNIT
    )
    can_share_sm = 2 * get_int(function.shared) <= target.shared_bytes
    is_memory_bound = _reads_operands_once(function) or any(isinstance(op, PrefetchOp) for op in function.walk())
    return (
        is_single_wave
        and can_share_sm
        and not is_memory_bound
        and _estimate_instruction_count(function.body.block) >= LONG_KERNEL_INSTRUCTIONS
    )


@dataclass(frozen=True)
class OverlapLaunchesPass(ModulePass):
    """Enables programmatic dependent launch for each `kernel.func`, where the target supports it.

    A kernel runs up to its first use of an argument, and waits there until its predecessor has finished. Prefetches
    need not wait. Nor do loads of program arguments that no earlier launch writes, such as weights, or a producer warp
    that copies only those. To order these after other programs too, the first kernel then waits before it launches its
    dependents.

    A long single-wave kernel needs idle SMs, so it and its predecessor launch their dependents only at their ends. A
    memory-bound kernel does so after its wait, since kernels that start far ahead would take its bandwidth.
    """

    name = "overlap-launches"

    target: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not (target := get_target(self.target)).has_dependent_launch:
            return
        kernels = {child.sym_name.data: child for child in op.ops if isinstance(child, kernel.FuncOp)}
        unwritten: dict[str, set[int]] = {}
        entry_kernels: set[str] = set()
        long_kernels = {name for name, function in kernels.items() if _is_long_single_wave(function, target)}
        late_triggers = set(long_kernels)
        for host in get_host_functions(op) if not any(function.overlaps for function in kernels.values()) else ():
            launches = list(_find_unwritten_operands(host, kernels))
            for name, operands in launches:
                unwritten[name] = unwritten.get(name, operands) & operands
            late_triggers.update(name for (name, _), (successor, _) in pairwise(launches) if successor in long_kernels)
            entry_kernels.update(name for name, _ in launches[:1] if any(unwritten[callee] for callee, _ in launches))
        for name, function in kernels.items():
            if function.overlaps is None and (
                wait := _insert_grid_dependency_wait(function, unwritten.get(name, set()))
            ):
                block = function.body.block
                trigger = OverlapOp.of(what="allow_later", location=function.location)
                assert block.first_op is not None
                if name in late_triggers:
                    block.add_op(trigger)
                elif name in entry_kernels or _reads_operands_once(function):
                    Rewriter.insert_op(trigger, InsertPoint.after(wait))
                else:
                    block.insert_op_before(trigger, block.first_op)
                function.properties["overlaps"] = as_attribute(True)
                if unwritten.get(name):
                    function.properties["settled"] = as_attribute(sorted(unwritten[name]))
