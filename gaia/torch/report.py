"""Reports of the compiled ops and fallbacks of each graph that the backend receives."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gaia.compiler import Lowered
from gaia.dialects.errors import FallbackWarning, GaiaError


def signal_fallback(reasons: Iterable[str], strict: bool) -> None:
    """Warns that ops run in PyTorch, or raises `GaiaError` if `strict`."""
    lines = "".join(f"\n  {reason}" for reason in reasons)
    if strict:
        raise GaiaError(f"Gaia cannot compile these ops, and `strict` keeps them from PyTorch:{lines}")
    warnings.warn(f"Gaia leaves these ops to PyTorch:{lines}", FallbackWarning, stacklevel=3)


@dataclass
class Report:
    kind: str
    """`inference`, `forward` or `backward`."""
    compiled: set[str] = field(default_factory=set)
    """The names of the ops that Gaia runs."""
    fallbacks: dict[str, str] = field(default_factory=dict)
    """Maps the name of each op that PyTorch runs to its source location and the reason."""
    programs: list[Lowered] = field(default_factory=list)
    """One for each segment between fallbacks, and each shape or bucket that the segment was compiled for."""

    def __str__(self) -> str:
        kernel_count = sum(len(program.kernels) for program in self.programs)
        heading = f"{self.kind} graph: {len(self.programs)} programs, {kernel_count} kernel launches"
        return "\n".join([heading, *(f"  in PyTorch: {reason}" for reason in self.fallbacks.values())])


_recordings: dict[int, list[Report]] = {}


def record_report(report: Report) -> bool:
    """Append `report` to each active recording, and return whether there is one.

    Recordings are process-wide, because backward graphs may compile on another thread.
    """
    for reports in list(_recordings.values()):
        reports.append(report)
    return bool(_recordings)


@contextmanager
def recording() -> Iterator[list[Report]]:
    """Yield a list that receives a report for each graph that is compiled in this context."""
    reports: list[Report] = []
    _recordings[id(reports)] = reports
    try:
        yield reports
    finally:
        del _recordings[id(reports)]
