"""CUDA devices: discovery, memory transfers and compilation."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.elements import Array, DType, Shape
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import MIN_CUDA_VERSION, TARGETS, format_target_name, get_target
from gaia.runtime.cuda import nvrtc
from gaia.runtime.cuda.driver import MAX_PORTABLE_CLUSTER_SIZE, check_result
from gaia.runtime.cuda.graphs import CudaGraph, GraphBuilder
from gaia.runtime.cuda.resources import relax_capture_mode
from gaia.runtime.device import Device, KernelDevice, Memory, Program, allocate_host_array, to_contiguous
from gaia.runtime.plan import Plan

_MIN_DRIVER_VERSION = 13000
"""In the encoding of `cuDriverGetVersion`. An older driver cannot load the cubins of NVRTC 13."""

_MAX_GPC_COUNT = 8
"""A cluster runs within one of a GPU's graphics processing clusters (GPCs), which divide its SMs among them."""


def _get_attribute(index: int, name: str) -> int:
    handle = check_result(cu.cuDeviceGet(index), f"open cuda:{index}")
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check_result(cu.cuDeviceGetAttribute(key, handle), f"describe cuda:{index}"))


def _get_capability(index: int) -> int:
    return 10 * _get_attribute(index, "COMPUTE_CAPABILITY_MAJOR") + _get_attribute(index, "COMPUTE_CAPABILITY_MINOR")


def _get_target_name(index: int) -> str:
    architecture = f"sm_{_get_capability(index)}"
    architecture += "a" * (f"{architecture}a" in TARGETS)
    sm_count = _get_attribute(index, "MULTIPROCESSOR_COUNT")
    # The driver gives the largest cluster only for a loaded kernel, so estimate it from the SMs of an average GPC.
    cluster = get_target(architecture).max_cluster_size
    return format_target_name(
        architecture,
        compute_unit_count=sm_count,
        shared_bytes=_get_attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        cache_bytes=_get_attribute(index, "L2_CACHE_SIZE"),
        max_cluster_size=cluster if sm_count >= cluster * _MAX_GPC_COUNT else min(cluster, MAX_PORTABLE_CLUSTER_SIZE),
    )


def discover_devices() -> list[Device]:
    try:
        check_result(cu.cuInit(0), "start")
    except RuntimeError:
        raise GaiaError("no NVIDIA driver is installed") from None
    if not (device_count := check_result(cu.cuDeviceGetCount(), "count the devices")):
        raise GaiaError("the NVIDIA driver sees no GPU")
    if (version := check_result(cu.cuDriverGetVersion(), "tell its version")) < _MIN_DRIVER_VERSION:
        raise GaiaError(f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and Gaia needs 13")
    import cupy

    nvrtc_version = nvrtc.get_version()
    supported = [capability for capability in nvrtc.list_architectures() if capability >= MIN_CUDA_VERSION]
    capabilities = [_get_capability(index) for index in range(device_count)]
    if not (indices := [index for index, capability in enumerate(capabilities) if capability in supported]):
        raise GaiaError(
            f"the GPU is sm_{capabilities[0]}, and NVRTC {nvrtc_version} compiles for sm_{min(supported)} to "
            f"sm_{max(supported)}"
        )
    return [CudaDevice(cupy, index) for index in indices]


class _ThreadState(threading.local):
    has_context = False
    """CuPy reports device 0 as current on a new thread, where the driver has no context yet."""
    graph_builder: GraphBuilder | None = None
    """While it is set, calls on device arrays add graph nodes to it, and launch nothing."""


class CudaDevice(KernelDevice):
    """Its `Memory` is a CuPy array, and is used on CuPy's current stream."""

    shares_host_memory = False
    survives_fork = False

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy = cupy
        self.index = index
        self.name = f"cuda:{index}"
        self.memory_errors = (MemoryError,)  # CuPy's error is one of these.
        self.thread_state = _ThreadState()
        handle = check_result(cu.cuDeviceGet(index), f"open {self.name}")
        self.target = _get_target_name(index)
        model = check_result(cu.cuDeviceGetName(128, handle), f"name {self.name}").partition(b"\0")[0].decode()
        memory_bytes = check_result(cu.cuDeviceTotalMem(handle), f"describe {self.name}")
        self.description = (
            f"{model}, {get_target(self.target).compute_unit_count} cores, {memory_bytes / 2**30:.0f} GiB"
        )
        driver_version = check_result(cu.cuDriverGetVersion(), "tell its version")
        self.identity = (
            f"{self.target} driver {driver_version} NVRTC {nvrtc.get_version()} {nvrtc.OPTIONS} {nvrtc.LINE_INFO}"
        )

    @contextmanager
    def make_current(self) -> Iterator[None]:
        self.check_process()
        runtime = self.cupy.cuda.runtime
        previous = runtime.getDevice()
        runtime.setDevice(self.index)
        self.thread_state.has_context = True
        try:
            yield
        finally:
            if previous != self.index:
                runtime.setDevice(previous)

    def upload_array(self, array: Array) -> Memory:
        array = to_contiguous(array)
        with self.make_current():
            memory = self.cupy.ndarray(array.shape, array.dtype)
        self.overwrite_array(memory, array)
        return memory

    def overwrite_array(self, memory: Memory, array: Array) -> None:
        array = to_contiguous(array)
        self._copy_and_wait(cu.cuMemcpyHtoDAsync, memory.data.ptr, array.ctypes.data, array.nbytes)

    def download_array(self, memory: Memory, shape: Shape, dtype: DType) -> Array:
        array = allocate_host_array(shape, dtype)
        self._copy_and_wait(cu.cuMemcpyDtoHAsync, array.ctypes.data, memory.data.ptr, array.nbytes)
        return array

    def download_async(self, memory: Memory, shape: Shape, dtype: DType) -> Callable[[], Array]:
        with self.make_current():
            nbytes = prod(shape) * dtype.itemsize
            stream = self.cupy.cuda.get_current_stream().ptr
            pinned = np.ndarray(shape, dtype, self.cupy.cuda.alloc_pinned_memory(nbytes))
            check_result(cu.cuMemcpyDtoHAsync(pinned.ctypes.data, memory.data.ptr, nbytes, stream), "copy to the host")
        copy_event = self.record_timestamp()

        def wait_for_copy() -> Array:
            copy_event.synchronize()
            return np.array(pinned)

        return wait_for_copy

    def _copy_and_wait(self, copy: Any, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            with self.make_current():
                stream = self.cupy.cuda.get_current_stream().ptr
                check_result(copy(destination, source, nbytes, stream), "copy between the host and the device")
                check_result(cu.cuStreamSynchronize(stream), "run the kernels")

    def get_free_bytes(self) -> int:
        with self.make_current():
            return int(self.cupy.cuda.runtime.memGetInfo()[0] + self.cupy.get_default_memory_pool().free_bytes())

    def reserve_memory(self, nbytes: int) -> None:
        """CuPy's pool keeps the block and suballocates from it. The driver would round each array up to 2 MiB."""
        with self.make_current():
            self.cupy.cuda.alloc(nbytes)

    def record_replay(self, call: Callable[[], object]) -> Callable[[], object]:
        """Record the launches of `call` as a CUDA graph, with a private pool for its scratch memory."""
        pool = self.cupy.cuda.MemoryPool()

        def record_call(builder: GraphBuilder) -> None:
            self.thread_state.graph_builder = builder
            try:
                call()
            finally:
                self.thread_state.graph_builder = None

        with self.make_current(), self.cupy.cuda.using_allocator(pool.malloc):
            graph = CudaGraph(record_call)

        def replay_graph(_in_use: object = (call, pool)) -> None:
            with self.make_current():
                graph.launch(self.cupy.cuda.get_current_stream().ptr)

        return replay_graph

    def synchronize(self) -> None:
        """Wait for this thread's streams. Synchronizing the context would invalidate other threads' captures."""
        with self.make_current():
            streams = {self.cupy.cuda.get_current_stream().ptr}
            if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
                streams.add(torch.cuda.current_stream(self.index).cuda_stream)
            for stream in streams:
                check_result(cu.cuStreamSynchronize(stream), "run the kernels")

    def record_timestamp(self) -> Any:
        with self.make_current():
            event = self.cupy.cuda.Event()
            event.record()
        return event

    def get_elapsed_seconds(self, first: Any, second: Any) -> float:
        return float(self.cupy.cuda.get_elapsed_time(first, second)) / 1e3

    def build_binaries(self, module: ModuleOp) -> tuple[bytes, ...]:
        return nvrtc.compile_module(module, get_target(self.target).architecture)

    def load_program(self, plan: Plan, binaries: Sequence[bytes]) -> Program:
        from gaia.runtime.cuda.program import CudaProgram

        with self.make_current(), relax_capture_mode():
            return CudaProgram(self, plan, binaries)
