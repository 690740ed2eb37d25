"""The base classes of the two OpenCL executors: launch by launch (program.py), and batched (batches.py)."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from gaia.runtime.device import Launcher, Program
from gaia.runtime.launcher_writer import LauncherWriter
from gaia.runtime.plan import Interface, Plan

if TYPE_CHECKING:
    from gaia.runtime.opencl.device import OpenCLDevice


class QueuedProgram(Program):
    """Its launcher does not depend on the arguments' library, so all calls of the full size share one."""

    def __init__(self, device: OpenCLDevice, launch_plan: Plan) -> None:
        self.device = device
        self.plan = launch_plan
        self._constants: dict[bytes, Any] = {}

    def upload_constant(self, data: bytes) -> Any:
        """Return the device copy of `data`, which the launchers for all sizes share."""
        if data not in self._constants:
            self._constants[data] = self.device.upload_array(np.frombuffer(data, np.uint8))
        return self._constants[data]

    @abstractmethod
    def write_launcher(self, launch_plan: Plan) -> Launcher: ...

    @cached_property
    def _launcher(self) -> Launcher:
        return self.write_launcher(self.plan)

    def make_launcher(self, kinds: Sequence[type | None], interface: Interface) -> Launcher:
        narrowed = self.plan.narrow_to(interface)
        return self._launcher if narrowed is self.plan else self.write_launcher(narrowed)


class QueueWriter(LauncherWriter):
    device: OpenCLDevice

    def __init__(self, launch_plan: Plan, device: OpenCLDevice) -> None:
        super().__init__(launch_plan, device)
        self.scratch_indices = count()

    @contextmanager
    def write_device_lock(self) -> Iterator[None]:
        """Write a block that holds the device's lock, and releases the scratch buffers on an out-of-memory error."""
        with self.write_block("try"), self.write_block(f"with {self.bind_global(self.device.lock)}"):
            yield
        with self.write_block(f"except {self.bind_global(self.memory_errors)}"):
            self.write_line(f"{self.bind_global(self.device.release_scratch)}()")
            self.write_line("raise")
