"""The scheduling passes. Each applies its part of the target's table in `rules`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from gaia.dialects.target import get_target
from gaia.passes.scheduling.driver import Scheduler
from gaia.passes.scheduling.rules import SCHEDULE_RULES


@dataclass(frozen=True)
class _SubgraphPass(ModulePass):
    """Applies the `SubgraphRule`s that name this pass."""

    target: str = "sm_90a"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = get_target(self.target)
        Scheduler(op, target, SCHEDULE_RULES[target.kind]).schedule_subgraphs(self.name)


@dataclass(frozen=True)
class ScheduleDecodingPass(_SubgraphPass):
    """Turns the named ops of an LLM decode step into a `domain.func` and a `domain.call` each.

    These are `opnode.attend` (attention over a KV cache), `opnode.gemv` of stored weights with few vectors, and
    `opnode.unpack`. A GEMV absorbs as its prologue the small `opnode.fused` node that computes its vector, and as
    epilogues the elementwise nodes that read its result a few adjacent elements at a time. Other nodes stay.
    """

    name = "schedule-decoding"


@dataclass(frozen=True)
class ScheduleScattersPass(_SubgraphPass):
    """Turns each `opnode.fused` that scatters many wide rows to data-dependent rows into three `domain.call`s.

    They partition the updates into buckets, reduce each bucket in registers, and scatter the overflow atomically.
    """

    name = "schedule-scatters"


@dataclass(frozen=True)
class ScheduleSortsPass(_SubgraphPass):
    """Turns each `opnode.argsort` and `opnode.sort` that `expand-classes` has left into `domain.call`s."""

    name = "schedule-sorts"


@dataclass(frozen=True)
class ScheduleChainsPass(_SubgraphPass):
    """Turns each chain of elementwise `opnode.fused` nodes into one multistage `domain.func` and a `domain.call`.

    In a chain, each batch element loads only what the same element stored, and that fits in shared memory. The stages
    of an FFT form a chain with the elementwise nodes around them. Other nodes stay.
    """

    name = "schedule-chains"


@dataclass(frozen=True)
class ScheduleLayersPass(_SubgraphPass):
    """Turns each sequence of narrow `opnode.fused` matmuls (a fused MLP) into one `domain.func` and a `domain.call`.

    A whole row of each result must fit in one tile and feed the next matmul, and all the weights must fit in shared
    memory together. It needs tensor cores. Other nodes stay.
    """

    name = "schedule-layers"


@dataclass(frozen=True)
class SchedulePass(ModulePass):
    """Turns each `opnode.fused` into a `domain.func`, tiled for the target, and a `domain.call` of it.

    Nodes that differ only in their tensors share one kernel. `rank` is a candidate index for autotuning: 0 selects the
    configuration with the lowest estimated cost, 1 the next, and so on.
    """

    name = "schedule"

    target: str = "sm_90a"
    rank: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = get_target(self.target)
        Scheduler(op, target, SCHEDULE_RULES[target.kind], self.rank).schedule_nodes()
