"""Schedules chains of nodes as multistage kernels, which keep their intermediates in shared memory or in cache."""

from collections.abc import Callable, Sequence

from xdsl.ir import Block, Operation

from gaia.dialects.opnode.structural_key import compute_subgraph_key
from gaia.dialects.target import Target
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig
from gaia.passes.scheduling.common.multistage_matching import StageChain, find_chains
from gaia.passes.scheduling.cpu import multistage as cpu_multistage
from gaia.passes.scheduling.driver import Scheduler
from gaia.passes.scheduling.gpu.multistage import MultistageKernel, emit_multistage
from gaia.passes.scheduling.gpu.multistage_plan import MultistagePlan, choose_multistage_config

type _ChainEmitter = Callable[[StageChain, Target], tuple[Block, LaunchConfig] | None]
"""Returns the body and launch configuration of a chain's kernel, or None if it does not fit or is not profitable."""


def schedule_gpu_chains(scheduler: Scheduler) -> None:
    _schedule_chains(scheduler, scheduler.target, _emit_gpu_multistage)


def schedule_cpu_chains(scheduler: Scheduler) -> None:
    target = cpu_multistage.make_multistage_target(scheduler.target)
    _schedule_chains(scheduler, target, cpu_multistage.emit_multistage)


def _emit_gpu_multistage(chain: StageChain, target: Target) -> tuple[Block, LaunchConfig] | None:
    config = choose_multistage_config(chain, target)
    if config is None or (plan := MultistagePlan(chain, config, target)).shared_bytes > target.shared_bytes:
        return None
    kernel = MultistageKernel(plan)
    return kernel.block, emit_multistage(kernel)


def _schedule_chains(scheduler: Scheduler, target: Target, emit_kernel: _ChainEmitter) -> None:
    """Replaces each chain by a call. Where `emit_kernel` rejects a chain, each half of it is tried in turn."""
    registry = scheduler.registry

    def schedule_chain(chain: StageChain) -> None:
        nodes = [stage.node for stage in chain.stages]

        def define_kernel() -> str | None:
            emitted = emit_kernel(chain, target)
            return registry.define_kernel(*emitted, len(chain.outputs), nodes) if emitted else None

        if name := registry.get_or_define(nodes[-1], compute_subgraph_key(nodes, chain.outputs), define_kernel):
            registry.replace_with_call(name, nodes, chain.inputs, chain.outputs)
        else:
            schedule_ops(nodes[: len(nodes) // 2])
            schedule_ops(nodes[len(nodes) // 2 :])

    def schedule_ops(ops: Sequence[Operation]) -> None:
        for chain in list(find_chains(ops, target)):
            schedule_chain(chain)

    for block in get_host_blocks(scheduler.module):
        schedule_ops(list(block.ops))
