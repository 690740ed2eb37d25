"""What passes may know about a device. They branch on these fields, never on the name."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr

from gaia.dialects.elements import F64, HALF_DTYPES, DType
from gaia.dialects.errors import GaiaError

TARGET_ATTRIBUTE = "gaia.target"
"""The module attribute that names the target for which its kernels were lowered."""

BUFFER_ALIGNMENT = 16
"""In bytes. The runtime passes a kernel only buffers whose address is a multiple of this."""

SECTOR_BYTES = 32
"""The granularity of a GPU's memory transactions. Accesses that are closer than this count as adjacent."""

CACHE_LINE_BYTES = 128
"""The size of a GPU cache line, and also of one word from each bank of shared memory."""

CPU_CACHE_LINE_BYTES = 64
"""The size of a CPU cache line, which is the granularity of prefetches and of non-temporal stores."""

REGISTERS_PER_COMPUTE_UNIT = 1 << 16
"""The 32-bit registers of one SM, which its resident threads divide among them."""


WARP_SIZE = 32
"""The threads of an NVIDIA warp, over which the fragments of `mma.sync` are distributed."""

WARPGROUP_SIZE = 4 * WARP_SIZE
"""The threads of a warpgroup, which execute `wgmma` and `setmaxnreg` together."""


class MmaScope(Enum):
    """The threads that execute one MMA instruction together."""

    WARP = "warp"
    WARPGROUP = "warpgroup"


@dataclass(frozen=True)
class MmaInstruction:
    """A matrix multiply-accumulate (MMA) instruction of the tensor cores."""

    shape: tuple[int, int, int]
    """The largest (M, N, K)."""
    operand_types: tuple[DType, ...]
    """The element types that it accepts. Both operands have the same one."""
    scope: MmaScope


_MMA_SYNC = MmaInstruction((16, 8, 16), HALF_DTYPES, MmaScope.WARP)
_MMA_SYNC_F64 = MmaInstruction((16, 8, 4), (F64,), MmaScope.WARP)
_WGMMA = MmaInstruction((64, 256, 16), HALF_DTYPES, MmaScope.WARPGROUP)


class TargetKind(Enum):
    """The execution model of a target, which selects its table of schedule rules."""

    GPU = "gpu"
    CPU = "cpu"


@dataclass(frozen=True)
class Target:
    name: str
    language: str
    """The language that the printer emits: "cuda" or "opencl"."""
    compute_unit_count: int
    """The number of SMs, or of CPU threads."""
    max_threads: int
    """The most threads of a workgroup (thread block). If 1, there are no barriers, and the thread works on vectors."""
    subgroup_size: int
    """The threads that can exchange values by shuffles (a warp); 1 if there are no shuffles."""
    shared_bytes: int
    """The shared memory of one workgroup."""
    vector_bytes: int
    """The widest load or store of one thread."""
    cache_bytes: int
    """The size of the last-level cache."""
    max_parameters: int = 84
    """The most parameters of a kernel. OpenCL guarantees 1,024 bytes of them, and a buffer with its offset takes 12."""
    mma_instructions: tuple[MmaInstruction, ...] = ()
    """The MMA instructions that Gaia emits for this target, fastest first. Each is faster than scalar FMAs."""
    may_lack_double: bool = False
    """Whether some devices of this target have no f64."""
    mma_speedup: int = 1
    """The approximate ratio of the tensor cores' bf16 throughput to the f32 throughput of scalar FMAs."""
    has_tma: bool = False
    """Whether there is a Tensor Memory Accelerator (TMA), which copies whole tiles into shared memory."""
    has_async_copy: bool = False
    """Whether a thread can copy from global to shared memory asynchronously (`cp.async`)."""
    float_atomic_lanes: int = 0
    """The most f32 lanes of one atomic add; 0 if there is no floating-point atomic add."""
    has_unaligned_vectors: bool = False
    """Whether a vector may start at any element."""
    max_cluster_size: int = 1
    """The most workgroups of a thread block cluster, which run concurrently and share distributed shared memory."""
    has_ordered_workgroups: bool = False
    """Whether workgroups start in the order of their ids, so that one may wait for an earlier one."""
    has_dependent_launch: bool = False
    """Whether a kernel can start before the previous one ends (programmatic dependent launch)."""
    has_intrinsics: bool = False
    """Whether there are instructions for the approximate (`coarse_`) operators and for rounding to bf16."""
    has_vector_permute: bool = False
    """Whether a thread can permute the lanes of a SIMD register, which bitonic sorting networks need."""
    has_serial_scatter: bool = False
    """Whether one thread scatters a whole row efficiently, so that a radix sort pays off on short rows too."""
    distance_test_cost: int = 1
    """The cost of one brute-force distance test relative to that of sorting. It is 1 on a GPU."""

    @property
    def has_tensor_cores(self) -> bool:
        """Whether the target lists any MMA instruction. Each one that does has `mma.sync` for f16 and bf16."""
        return bool(self.mma_instructions)

    def find_mma(self, operand_type: DType, scope: MmaScope | None = None) -> MmaInstruction | None:
        """Return the fastest MMA instruction for `operand_type`, restricted to `scope` if given, or None."""
        for instruction in self.mma_instructions:
            if operand_type in instruction.operand_types and scope in (None, instruction.scope):
                return instruction
        return None

    @property
    def architecture(self) -> str:
        """The name without any device limits."""
        return self.name.partition("-")[0] if self.language == "cuda" else self.name

    @property
    def is_cpu(self) -> bool:
        return self.max_threads == 1

    @property
    def kind(self) -> TargetKind:
        return TargetKind.CPU if self.is_cpu else TargetKind.GPU


_TURING = Target(
    name="sm_75",
    language="cuda",
    compute_unit_count=40,
    max_threads=1024,
    subgroup_size=WARP_SIZE,
    shared_bytes=64 << 10,
    vector_bytes=16,
    cache_bytes=4 << 20,
    float_atomic_lanes=1,
    has_ordered_workgroups=True,
)
_AMPERE = replace(
    _TURING,
    name="sm_80",
    compute_unit_count=108,
    shared_bytes=163 << 10,
    cache_bytes=40 << 20,
    mma_instructions=(_MMA_SYNC,),
    mma_speedup=16,
    has_async_copy=True,
    has_intrinsics=True,
)
_HOPPER = replace(
    _AMPERE,
    name="sm_90a",
    compute_unit_count=132,
    shared_bytes=227 << 10,
    cache_bytes=50 << 20,
    mma_instructions=(_WGMMA, _MMA_SYNC, _MMA_SYNC_F64),
    has_tma=True,
    float_atomic_lanes=4,
    max_cluster_size=16,
    has_dependent_launch=True,
)
_GPU = Target("opencl-gpu", "opencl", 64, 256, 1, 32 << 10, 16, 4 << 20, may_lack_double=True)
_CPU = Target(
    name="opencl-cpu",
    language="opencl",
    compute_unit_count=8,
    max_threads=1,
    subgroup_size=1,
    shared_bytes=32 << 10,
    vector_bytes=64,
    cache_bytes=8 << 20,
    has_unaligned_vectors=True,
    has_vector_permute=True,
    has_serial_scatter=True,
    distance_test_cost=2,
)
TARGETS = {
    target.name: target
    for target in (
        _HOPPER,
        _AMPERE,
        _GPU,
        replace(_GPU, name="opencl-gpu-intel", subgroup_size=16),
        _CPU,
        replace(_CPU, name="opencl-cpu-256", vector_bytes=32),
    )
}


_DATA_CENTER_VERSIONS = (80, 90, 100, 103)
"""Compute capabilities whose tensor cores run at full rate. The others are those of GeForce and embedded GPUs."""

_LIMITS = {
    "cores": ("compute_unit_count", 1),
    "shared": ("shared_bytes", 1024),
    "cache": ("cache_bytes", 1024),
    "cluster": ("max_cluster_size", 1),
}
"""Maps each keyword of a target name to the field that it sets and the unit of its value."""

_CUDA_NAME = re.compile(
    r"(?P<architecture>sm_(?P<version>\d{2,3})(?P<suffix>[af]?))"
    rf"(?P<limits>(?:-(?:{'|'.join(_LIMITS)})[1-9]\d{{0,6}})*)"
)

MIN_CUDA_VERSION = 75
"""The oldest compute capability that CUDA 13 compiles for."""

_MIN_VERSION_BY_SUFFIX = {"": MIN_CUDA_VERSION, "a": 90, "f": 100}
"""The first compute capability with a baseline, an architecture-specific and a family-specific feature set."""


@lru_cache(maxsize=64)
def get_target(name: str) -> Target:
    """Return a listed target, or for any other NVIDIA architecture from sm_75 on, the limits that all of them meet.

    An architecture may be followed by the limits of one device, as in `sm_90a-cores114-cluster8`. They are part of the
    name so that cache keys and stored IR include them.
    """
    if name in TARGETS:
        return TARGETS[name]
    match = _CUDA_NAME.fullmatch(name)
    if not match or (version := int(match["version"])) < _MIN_VERSION_BY_SUFFIX[match["suffix"]]:
        raise GaiaError(f"unknown target '{name}': choose from {', '.join(TARGETS)}, or another sm_NN from sm_75 on")
    speedup = _AMPERE.mma_speedup if version in _DATA_CENTER_VERSIONS else 2
    generic = replace(_AMPERE, shared_bytes=99 << 10, mma_speedup=speedup) if version >= 80 else _TURING
    limits: dict[str, Any] = {}
    for keyword, count in re.findall(r"-([a-z]+)(\d+)", match["limits"]):
        field, unit = _LIMITS[keyword]
        limits[field] = int(count) * unit
    architecture = match["architecture"]
    target = TARGETS.get(architecture, generic)
    if (cluster_size := limits.get("max_cluster_size", 1)) > target.max_cluster_size:
        raise GaiaError(
            f"target '{name}' has clusters of {cluster_size}, but {architecture} allows {target.max_cluster_size}"
        )
    return replace(target, name=name, **limits)


def format_target_name(architecture: str, **limits: int) -> str:
    """Return the name of `architecture` with `limits`, which are keyed by field. Default values are omitted."""
    defaults = get_target(architecture)
    overrides = (
        f"{keyword}{limits[field] // unit}"
        for keyword, (field, unit) in _LIMITS.items()
        if limits[field] != getattr(defaults, field)
    )
    return "-".join([architecture, *overrides])


def set_module_target(module: ModuleOp, name: str) -> Target:
    """Record target `name` on `module` and return it. Raise GaiaError if the IR was lowered for another target."""
    target = get_target(name)
    if (recorded := module.attributes.setdefault(TARGET_ATTRIBUTE, StringAttr(name))) != StringAttr(name):
        raise GaiaError(f"this IR was lowered for {recorded}, so it cannot go on to '{name}'")
    return target
