"""Runs a plan through PyOpenCL, one enqueue for each launch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyopencl as cl

from gaia.dialects.elements import DType
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import BUFFER_ALIGNMENT
from gaia.runtime import plan
from gaia.runtime.device import Launcher, allocate_host_array
from gaia.runtime.launcher_writer import join_names
from gaia.runtime.opencl import memory_pool
from gaia.runtime.opencl.queued_program import QueuedProgram, QueueWriter
from gaia.runtime.plan import Name, Plan, Step
from gaia.runtime.throttling import InsertFence

if TYPE_CHECKING:
    from gaia.runtime.opencl.device import OpenCLDevice

_ZERO_OFFSET = np.uint32(0)


class _BufferView(NamedTuple):
    """A buffer of the plan, at an offset in an OpenCL memory object."""

    memory: cl.Buffer
    start: np.uint32 = _ZERO_OFFSET
    """In units of `BUFFER_ALIGNMENT`: see gaia/printers/opencl/buffer_offsets.py."""

    @property
    def byte_offset(self) -> int:
        return int(self.start) * BUFFER_ALIGNMENT


def _read_scalar(device: OpenCLDevice, source: _BufferView, dtype: DType) -> Any:
    return device.read_buffer(source.memory, (), dtype, source.byte_offset)[()]


def _enqueue_copy(queue: cl.CommandQueue, destination: _BufferView, source: _BufferView, nbytes: int) -> None:
    if source != destination:
        cl.enqueue_copy(
            queue,
            destination.memory,
            source.memory,
            byte_count=nbytes,
            src_offset=source.byte_offset,
            dst_offset=destination.byte_offset,
        )


class OpenCLProgram(QueuedProgram):
    def __init__(self, device: OpenCLDevice, launch_plan: Plan, cl_program: Any) -> None:
        super().__init__(device, launch_plan)
        self.kernels: dict[str, cl.Kernel] = {}
        for launch in launch_plan.launches:
            if launch.name not in self.kernels:
                self.kernels[launch.name] = self._load_kernel(cl_program, launch)

    def _load_kernel(self, cl_program: Any, launch: plan.Launch) -> cl.Kernel:
        if launch.cluster or "map" in launch.parameters:
            raise GaiaError(f"{launch.name} needs clusters or tensor maps, which OpenCL does not have")
        device = self.device.device
        try:
            kernel = cl.Kernel(cl_program, launch.name)
        except cl.Error as error:
            raise GaiaError(f"cannot load {launch.name} on {self.device.name}: {error}") from None
        max_threads = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        if prod(launch.group) > max_threads:
            raise GaiaError(
                f"{launch.name} has groups of {prod(launch.group)}; {self.device.name} allows {max_threads}"
            )
        if launch.shared_bytes > device.local_mem_size:
            raise GaiaError(
                f"{launch.name} needs {launch.shared_bytes} bytes of shared memory; "
                f"{self.device.name} has {device.local_mem_size}"
            )
        return kernel

    def write_launcher(self, launch_plan: Plan) -> Launcher:
        return _OpenCLLauncherWriter(self, launch_plan).build_launcher()


class _OpenCLLauncherWriter(QueueWriter):
    def __init__(self, program: OpenCLProgram, launch_plan: Plan) -> None:
        super().__init__(launch_plan, program.device)
        self.program = program
        self.queue = self.bind_global(self.device.queue)

    @contextmanager
    def write_call_scope(self, parameters: list[Name]) -> Iterator[None]:
        with self.write_device_lock():
            yield
        if self.device.shares_host_memory:
            # Even after an error, kernels must finish with the caller's arrays before the call returns.
            with self.write_block("finally"):
                self.write_line(f"{self.queue}.finish()")

    def get_fence(self) -> tuple[InsertFence, Name]:
        return (lambda queue: cl.enqueue_marker(queue).wait), self.queue

    def _write_buffer_view(self, name: Name, *fields: str) -> None:
        self.write_line(f"{name} = {self.bind_global(_BufferView)}({join_names(fields)})")

    def write_argument(self, index: int, name: Name) -> None:
        wrap = self.bind_global(self.device.wrap_host_array) if self.device.shares_host_memory else ""
        self._write_buffer_view(name, f"{wrap}({name}_array)")

    def write_device_step(self, step: Step) -> None:
        device = self.device
        bind = self.bind_global
        write = self.write_line
        match step:
            case plan.AllocateStep(name, spec, returned=False):
                get_scratch = bind(device.get_scratch_buffer)
                self._write_buffer_view(name, f"{get_scratch}({next(self.scratch_indices)}, {spec.nbytes})")
            case plan.AllocateStep(name, spec) if (
                device.shares_host_memory and spec.nbytes >= memory_pool.MIN_POOLED_BYTES
            ):
                allocate = bind(device.host_pool.allocate_array)
                write(f"{name}_array, {name} = {allocate}({spec.shape}, {bind(spec.dtype)}, {spec.nbytes})")
                self._write_buffer_view(name, name)
            case plan.AllocateStep(name, spec) if device.shares_host_memory:
                write(f"{name}_array = {bind(allocate_host_array)}({spec.shape}, {bind(spec.dtype)})")
                self._write_buffer_view(name, f"{bind(device.wrap_host_array)}({name}_array)")
            case plan.AllocateStep(name, spec):
                write(f"{name}_array = {bind(device.allocate_pooled)}({spec.nbytes})")
                self._write_buffer_view(name, f"{name}_array")
            case plan.BufferViewStep(name, source, offset):
                self._write_buffer_view(name, f"{source}.memory", bind(np.uint32(offset // BUFFER_ALIGNMENT)))
            case plan.ConstantStep(name, data):
                memory = self.program.upload_constant(data)
                buffer = device.wrap_host_array(memory) if device.shares_host_memory else memory
                write(f"{name} = {bind(_BufferView(buffer))}")
            case plan.ReadStep(name, dtype, source):
                write(f"{name} = {bind(_read_scalar)}({bind(device)}, {source}, {bind(dtype)})")
            case plan.ClearStep(name):
                write(f"{bind(cl.enqueue_fill_buffer)}({self.queue}, {name}.memory, {bind(np.int32(0))}, 0, 4)")
            case plan.CopyStep(source, destination, nbytes):
                write(f"{bind(_enqueue_copy)}({self.queue}, {destination}, {source}, {nbytes})")
            case plan.Launch():
                self._write_launch(step)

    def _write_launch(self, launch: plan.Launch) -> None:
        kernel = self.bind_global(self.program.kernels[launch.name])
        offset_indices = count(len(launch.arguments))
        for index, (parameter, argument) in enumerate(zip(launch.parameters, launch.arguments, strict=True)):
            # `set_arg` takes 8 us to find out that a scalar is not a buffer.
            if parameter == "buffer":
                self.write_line(f"{kernel}.set_arg({index}, {argument}.memory)")
                self.write_line(f"{kernel}._set_arg_buf({next(offset_indices)}, {argument}.start)")
            else:
                self.write_line(f"{kernel}._set_arg_buf({index}, {argument})")
        global_size = tuple(extent * size for extent, size in zip(launch.grid, launch.group, strict=True))
        enqueue = self.bind_global(cl.enqueue_nd_range_kernel)
        self.write_line(f"{enqueue}({self.queue}, {kernel}, {global_size}, {launch.group})")
