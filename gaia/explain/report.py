"""The data of a report on a program's kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.elements import Shape
from gaia.explain.provenance import KernelDependency, SourceLine
from gaia.explain.registers import RegisterUsage
from gaia.explain.timing import KernelTiming
from gaia.explain.warp_traffic import WarpTraffic, compute_overhead_ratio
from gaia.explain.work_estimate import KernelWork


@dataclass(frozen=True)
class KernelProfile:
    """One kernel. Its figures are for one launch, and are None where they cannot be determined."""

    name: str
    launch_count: int
    """The number of launch sites in the host function. A site in a loop counts once."""
    grid: Shape
    group: Shape
    shared_bytes: int
    lines: tuple[SourceLine, ...]
    cuts: tuple[KernelDependency, ...]
    work: KernelWork | None
    traffic: tuple[WarpTraffic, ...]
    registers: RegisterUsage | None
    timing: KernelTiming | None

    @property
    def coalescing(self) -> float | None:
        """The minimum number of global memory sectors over the number that a warp accesses. The best is 1."""
        ratio = compute_overhead_ratio(access for access in self.traffic if not access.is_shared)
        return ratio and 1 / ratio

    @property
    def bank_conflicts(self) -> float | None:
        """Shared memory transactions over the number that conflict-free accesses would take. The best is 1."""
        return compute_overhead_ratio(access for access in self.traffic if access.is_shared)


@dataclass(frozen=True, repr=False)
class ProgramReport:
    """A program's kernels, and its IR at each tier. It prints as a table."""

    target: str
    device: str | None
    """The description of the device that the kernels were timed on."""
    kernels: tuple[KernelProfile, ...]
    """In the order of their first launches."""
    tiers: Mapping[str, ModuleOp] = field(compare=False)

    def __repr__(self) -> str:
        from gaia.explain.text import format_report

        return format_report(self)

    def html(self) -> str:
        """Return the report as a self-contained HTML page."""
        from gaia.explain.page import render_page

        return render_page(self)
