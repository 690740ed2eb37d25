"""Schedules sequences of narrow matmuls as fused MLP kernels, which keep their activations in registers."""

from gaia.dialects.opnode.structural_key import compute_subgraph_key
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.scheduling.driver import Scheduler
from gaia.passes.scheduling.gpu.fused_mlp import FusedMlpKernel, choose_fused_mlp_config
from gaia.passes.scheduling.gpu.fused_mlp_matching import FusedMlp, find_fused_mlps


def schedule_fused_mlps(scheduler: Scheduler) -> None:
    if not scheduler.target.has_tensor_cores:
        return
    for block in get_host_blocks(scheduler.module):
        # In reverse: a replacement changes the tensors that later nodes load, which their access analyses refer to.
        for mlp in reversed(list(find_fused_mlps(list(block.ops), scheduler.target))):
            _schedule_fused_mlp(mlp, scheduler)


def _schedule_fused_mlp(mlp: FusedMlp, scheduler: Scheduler) -> None:
    target = scheduler.target
    registry = scheduler.registry

    def define_kernel() -> str:
        kernel = FusedMlpKernel(mlp, choose_fused_mlp_config(mlp, target), target)
        return registry.define_kernel(kernel.block, kernel.emit_kernel(), len(mlp.outputs), mlp.nodes)

    name = registry.get_or_define(mlp.nodes[-1], compute_subgraph_key(mlp.nodes, mlp.outputs), define_kernel)
    registry.replace_with_call(name, mlp.nodes, mlp.inputs, mlp.outputs)
