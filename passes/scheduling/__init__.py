"""Scheduling: turns fused nodes into kernels of tile ops, each of which describes the work of one workgroup.

`driver` applies the rules that `rules` lists for each kind of target. The schedules themselves are in `gpu`, `cpu`
and `common`. A plugin adds its own with the names exported here.
"""

from gaia.dialects.target import TargetKind
from gaia.passes.scheduling.common.kernel_builder import KernelBuilder, LaunchConfig, TileBody
from gaia.passes.scheduling.driver import ScheduleRule, register_schedule

__all__ = ["KernelBuilder", "LaunchConfig", "ScheduleRule", "TargetKind", "TileBody", "register_schedule"]
