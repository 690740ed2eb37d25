"""What the stages before scheduling may ask about it, without importing it."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Protocol

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from gaia.dialects.opnode import AttendOp
from gaia.dialects.opnode.fused import FusedOp
from gaia.dialects.target import Target
from gaia.passes import create_schedule_queries
from gaia.passes.analysis.accesses import AccessAnalysis
from gaia.passes.analysis.attention import AttentionProblem
from gaia.passes.analysis.stencil_dataflow import StencilDataflow


class ScheduleQueries(Protocol):
    """The capabilities and costs of one target's schedules. No query changes the IR."""

    @property
    def target(self) -> Target: ...

    def can_schedule_attention(self, attention: AttentionProblem) -> bool:
        """Whether a fused attention kernel supports the operand types, views and head sizes of `attention`."""

    def can_saturate_with_clusters(self, accesses: AccessAnalysis) -> bool:
        """Whether thread block clusters can keep the node's rows in registers and still occupy enough SMs."""

    def has_single_pass_scan(self, accesses: AccessAnalysis) -> bool:
        """Whether the node gets the single-pass scan with look-back, which spreads a row over the device itself."""

    def is_scanned_in_sequence(self, node: FusedOp) -> bool:
        """Whether the scans of `node` combine their elements from left to right, as NumPy's do."""

    def has_decoding_schedule(self, op: Operation) -> bool:
        """Whether `schedule-decoding` schedules the named op `op` directly."""

    def choose_kv_split_count(self, op: AttendOp) -> int:
        """Return the number of parts into which to split the KV cache of `op`, so that it fills the device."""

    def get_max_resident_length(self) -> int:
        """Return about how many f32 elements a GPU workgroup or cluster can keep in registers."""

    def estimate_stencil_time(self, dataflow: StencilDataflow) -> float:
        """Return the cost of the best stencil kernel for `dataflow`, or infinity if no tile fits in registers."""


@dataclass(frozen=True)
class ScheduleAwarePass(ModulePass):
    """A pass whose rewrites depend on what `target` can schedule.

    The pipeline passes `queries` in. It is not a pass option: a pass that runs alone gets the default for `target`.
    """

    target: str
    _: KW_ONLY
    queries: InitVar[ScheduleQueries | None] = None

    def __post_init__(self, queries: ScheduleQueries | None) -> None:
        vars(self)["_queries"] = queries

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.rewrite_module(op, vars(self)["_queries"] or create_schedule_queries(self.target))

    @abstractmethod
    def rewrite_module(self, module: ModuleOp, queries: ScheduleQueries) -> None: ...
