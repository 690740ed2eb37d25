"""Runs a plan through the CUDA driver. A call is asynchronous, on the current stream of the arguments' library."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from cuda.bindings import driver as cu

from gaia.dialects.elements import U8, Shape, get_row_major_strides
from gaia.runtime import plan
from gaia.runtime.cuda import driver
from gaia.runtime.cuda.graphs import GraphBuilder, GraphCache, Stream, is_graph_profitable, is_recording
from gaia.runtime.device import Launcher, Program
from gaia.runtime.launcher_writer import LauncherWriter, join_names
from gaia.runtime.plan import Name, Plan, Step, Steps, ValueSpec
from gaia.runtime.throttling import InsertFence

if TYPE_CHECKING:
    from gaia.runtime.cuda.device import CudaDevice

_ASYNC_STEPS = (
    plan.BufferViewStep,
    plan.ConstantStep,
    plan.ScalarStep,
    plan.ClearStep,
    plan.CopyStep,
    plan.TensorMapStep,
    plan.Launch,
)
_MAX_EARLY_CHECK_LAUNCHES = 8


def _is_torch(array_type: type | None) -> bool:
    return array_type is not None and "torch" in sys.modules and issubclass(array_type, sys.modules["torch"].Tensor)


# These private functions take a fraction of the time of the public ones. torch.compile's own launchers call them.
def _get_torch_stream_getter(torch: Any) -> Any:
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


def _get_torch_allocator(torch: Any) -> Any:
    def allocate_tensor(shape: Shape, strides: Shape, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    return getattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate_tensor)


def _enqueue_copy(destination: int, source: int, nbytes: int, stream: Stream) -> None:
    if destination == source or not nbytes:
        return
    if isinstance(stream, GraphBuilder):
        stream.add_copy(destination, source, nbytes)
    else:
        driver.check_result(cu.cuMemcpyDtoDAsync(destination, source, nbytes, stream), "copy a buffer")


def _insert_fence(stream: Stream) -> Callable[[], None] | None:
    if is_recording(stream):
        return None
    event = driver.CudaEvent()
    event.record(cast(int, stream))
    return event.synchronize


class CudaProgram(Program):
    def __init__(self, device: CudaDevice, launch_plan: Plan, binaries: Sequence[bytes]) -> None:
        self.device = device
        self.plan = launch_plan
        modules = [driver.CudaModule(cubin) for cubin in binaries]
        self.kernels: dict[tuple[Any, ...], driver.CudaKernel] = {}
        for launch in launch_plan.launches:
            if launch.configuration not in self.kernels:
                self.kernels[launch.configuration] = driver.CudaKernel(launch, modules)
        self.lock = threading.Lock()
        """Held during a call, since each `CudaKernel` stores the call's arguments and stream."""
        self.stream: Stream = 0
        self.status_words = {
            step.buffer: driver.StatusWord() for step in launch_plan.steps if isinstance(step, plan.ClearStep)
        }
        self._constants: dict[bytes, Any] = {}

    def use_stream(self, stream: Stream) -> None:
        for kernel in self.kernels.values():
            if isinstance(stream, GraphBuilder):
                kernel.enqueue = partial(stream.add_kernel, kernel)
            else:
                kernel.use_stream(stream)
        self.stream = stream

    def upload_constant(self, data: bytes) -> int:
        """Return the device address of a copy of `data`, which lives as long as the program."""
        if data not in self._constants:
            self._constants[data] = self.device.upload_array(np.frombuffer(data, U8))
        return int(self._constants[data].data.ptr)

    def make_launcher(self, kinds: Sequence[type | None], interface: plan.Interface) -> Launcher:
        with self.lock:
            from_torch = tuple(map(_is_torch, kinds))
            return _CudaLauncherWriter(self, self.plan.narrow_to(interface), from_torch).build_launcher()


class _CudaLauncherWriter(LauncherWriter):
    """With any torch argument, the stream and all memory are torch's; with none, they are CuPy's."""

    device: CudaDevice

    def __init__(self, program: CudaProgram, launch_plan: Plan, from_torch: Sequence[bool]) -> None:
        super().__init__(launch_plan, program.device)
        self.program = program
        self.from_torch = from_torch
        self.is_status_event_recorded = False
        """Whether the status word's event is recorded after the last kernel that can store to it."""
        self.torch: Any = sys.modules["torch"] if any(from_torch) else None
        if self.torch is not None:
            self.memory_errors = (*self.memory_errors, self.torch.OutOfMemoryError)

    def _launch_on_device(self, launch: Launcher, *arguments: Any) -> tuple[Any, ...]:
        with (
            nullcontext() if self.torch is None else self.torch.cuda.device(self.device.index),
            self.device.make_current(),
        ):
            return launch(*arguments)

    @contextmanager
    def write_call_scope(self, parameters: list[Name]) -> Iterator[None]:
        bind = self.bind_global
        write = self.write_line
        device = self.device
        device_getters = [device.cupy.cuda.runtime.getDevice]
        if self.torch is not None and self.torch.cuda.device_count() > 1:
            # torch allocates on its own current device, which differs from the driver's until that has a context.
            device_getters.append(self.torch.cuda.current_device)
        is_other_device = " or ".join(f"{bind(getter)}() != {device.index}" for getter in device_getters)
        with self.write_block(f"if {is_other_device} or not {bind(device.thread_state)}.has_context"):
            write(f"return {bind(self._launch_on_device)}(launch, {join_names(parameters)})")
        cupy_stream = f"{bind(device.cupy.cuda.get_current_stream)}().ptr"
        if self.torch is None:
            write(f"stream = {bind(device.thread_state)}.graph_builder or {cupy_stream}")
        else:
            write(f"stream = {bind(_get_torch_stream_getter(self.torch))}({device.index})")
        specs = self.plan.interface.arguments
        has_mixed_libraries = self.torch is not None and sum(self.from_torch) < sum(spec.is_tensor for spec in specs)
        if has_mixed_libraries:
            write(f"{bind(driver.order_streams)}({cupy_stream}, stream)")
        with self.write_block(f"with {bind(self.program.lock)}"):
            yield
        if has_mixed_libraries:
            write(f"{bind(driver.order_streams)}(stream, {cupy_stream})")

    def get_fence(self) -> tuple[InsertFence, Name]:
        return _insert_fence, "stream"

    def _write_enqueue(self, steps: Steps) -> None:
        program = self.bind_global(self.program)
        self.write_line(f"if stream != {program}.stream: {program}.use_stream(stream)")
        self.write_steps(steps)

    def write_body(self, steps: Steps) -> None:
        """Without control flow, the steps between the allocations and the status check can be replayed as a graph."""
        start = max((index + 1 for index, step in enumerate(steps) if isinstance(step, plan.AllocateStep)), default=0)
        stop = len(steps) - 2 * (bool(steps) and isinstance(steps[-1], plan.CheckStep))
        launch_count = sum(isinstance(step, plan.Launch) for step in steps[start:stop])
        is_straight_line = all(isinstance(step, (plan.AllocateStep, *_ASYNC_STEPS)) for step in steps[:stop])
        if not is_straight_line or launch_count != len(self.plan.launches):
            self._write_enqueue(steps)
            return
        self.write_steps(steps[:start])
        queued = steps[start + self._write_early_checks(steps[start:stop]) : stop]
        nbytes = sum(spec.nbytes for spec in (*self.plan.interface.arguments, *self.plan.interface.results))
        if is_graph_profitable(launch_count, nbytes):
            allocated = [step.name for step in steps[:start] if isinstance(step, plan.AllocateStep)]
            self._write_graph_replay(queued, allocated)
        else:
            self._write_enqueue(queued)
        self.write_steps(steps[stop:])

    def _write_graph_replay(self, steps: Steps, allocated: Sequence[Name]) -> None:
        with self.write_block("def enqueue(stream)"):
            self._write_enqueue(steps)
        arguments = zip(self.plan.arguments, self.plan.interface.arguments, strict=True)
        # Scalars are keyed by their bits, since 0.0 equals -0.0.
        key = [name if spec.is_tensor else f"{name}.tobytes()" for name, spec in arguments]
        self.write_line(f"{self.bind_global(GraphCache())}.run(({join_names([*key, *allocated])}), enqueue, stream)")

    def _write_early_checks(self, steps: Steps) -> int:
        """Write the leading launches if only they can fail a check, so that the host waits for those alone.

        Returns the number of steps written.
        """
        launches = [(index, step) for index, step in enumerate(steps) if isinstance(step, plan.Launch)]
        for name, status in self.program.status_words.items():
            count = max((order + 1 for order, (_, step) in enumerate(launches) if name in step.arguments), default=0)
            if 0 < count <= min(_MAX_EARLY_CHECK_LAUNCHES, len(launches) // 2):
                self._write_enqueue(steps[: (step_count := launches[count - 1][0] + 1)])
                self.write_line(f"{self.bind_global(status.event)}.record(stream)")
                self.is_status_event_recorded = True
                return step_count
        return 0

    def write_argument(self, index: int, name: Name) -> None:
        self.write_line(f"{name} = {name}_array.{'data_ptr()' if self.from_torch[index] else 'data.ptr'}")

    def _write_allocation(self, name: Name, spec: ValueSpec, returned: bool) -> None:
        """Both libraries' allocators order reuse by stream, so scratch memory may be dropped while kernels use it."""
        bind = self.bind_global
        cupy = self.device.cupy
        torch = self.torch
        if torch is not None:
            arguments = f"{spec.shape}, {get_row_major_strides(spec.shape)}, {bind(getattr(torch, spec.dtype.name))}"
            self.write_line(f"{name}_array = {bind(_get_torch_allocator(torch))}({arguments})")
            self.write_line(f"{name} = {name}_array.data_ptr()")
        elif returned:
            self.write_line(f"{name}_array = {bind(cupy.ndarray)}({spec.shape}, {bind(spec.dtype)})")
            self.write_line(f"{name} = {name}_array.data.ptr")
        else:
            self.write_line(f"{name}_array = {bind(cupy.cuda.alloc)}({spec.nbytes})")
            self.write_line(f"{name} = {name}_array.ptr")

    def write_device_step(self, step: Step) -> None:
        bind = self.bind_global
        write = self.write_line
        statuses = self.program.status_words
        match step:
            case plan.AllocateStep(name) if name in statuses:
                # Each call ends by waiting for the kernels that could store here, so none is left.
                write(f"{name}, {bind(statuses[name].word)}.value = {statuses[name].address}, 0")
            case plan.ReadStep(name, _, source) if source in statuses:
                if not self.is_status_event_recorded:
                    write(f"{bind(statuses[source].event)}.record(stream)")
                write(f"{name} = {bind(statuses[source])}.read()")
            case plan.AllocateStep(name, spec, returned):
                self._write_allocation(name, spec, returned)
            case plan.BufferViewStep(name, source, offset):
                write(f"{name} = {source} + {offset}")
            case plan.ConstantStep(name, data):
                write(f"{name} = {self.program.upload_constant(data)}")
            case plan.ReadStep(name, dtype, source):
                write(f"{name} = {bind(driver.read_scalar)}({source}, {bind(dtype)}, stream)")
            case plan.CopyStep(source, destination, nbytes):
                write(f"{bind(_enqueue_copy)}({destination}, {source}, {nbytes}, stream)")
            case plan.TensorMapStep(name, buffer):
                write(f"{name} = {bind(driver.make_tensor_map_encoder(step))}({buffer})")
            case plan.Launch():
                kernel = self.program.kernels[step.configuration]
                pack = bind(kernel.pack_arguments)
                write(f"{pack}({bind(kernel.argument_buffer)}, 0, {join_names(step.arguments)})")
                write(f"failure, = {bind(kernel)}.enqueue()")
                write(f"if failure: {bind(driver.raise_driver_error)}(failure, {bind(f'launch {kernel.name}')})")
