"""Generates a Python function from a plan, so that a call has no interpretation overhead."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gaia.dialects.errors import GaiaError, make_check_error
from gaia.runtime import plan
from gaia.runtime.device import Device, Launcher
from gaia.runtime.plan import Name, Plan, Step, Steps
from gaia.runtime.throttling import InsertFence, LoopThrottle


def _make_loop_range(start: int, stop: int, step: int, location_prefix: str) -> range:
    if step <= 0:
        raise GaiaError(f"{location_prefix}the step of a loop must be positive, not {step}")
    return range(start, stop, step)


def join_names(names: tuple[Name, ...] | list[Name]) -> str:
    return "".join(f"{name}, " for name in names)


class LauncherWriter(ABC):
    """In the function, a buffer `v1` is whatever the device's kernels take, and `v1_array` the `Memory` behind it.

    Only the plan's own names and numbers are written as text. Every other object is passed to `bind_global`.
    """

    def __init__(self, launch_plan: Plan, device: Device) -> None:
        self.plan = launch_plan
        self.device = device
        self.memory_errors = device.memory_errors
        self._lines: list[str] = []
        self._depth = 0
        self._globals: dict[str, Any] = {}

    def bind_global(self, value: object) -> str:
        """Add `value` to the generated function's globals, and return its name there."""
        name = f"k{id(value)}"
        self._globals[name] = value
        return name

    def write_line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def write_block(self, header: str) -> Iterator[None]:
        self.write_line(f"{header}:")
        self._depth += 1
        self.write_line("pass")
        yield
        self._depth -= 1

    def build_launcher(self) -> Launcher:
        names = self.plan.arguments
        specs = self.plan.interface.arguments
        parameters = [f"{name}_array" if spec.is_tensor else name for name, spec in zip(names, specs, strict=True)]
        with self.write_block(f"def launch({join_names(parameters)})"):
            if not self.device.survives_fork:
                device = self.bind_global(self.device)
                self.write_line(f"if {device}.is_forked: {device}.check_process()")
            with self.write_block("try"), self.write_call_scope(parameters):
                for index, (name, spec) in enumerate(zip(names, specs, strict=True)):
                    if spec.is_tensor:
                        self.write_argument(index, name)
                    else:
                        self.write_line(f"{name} = {self.bind_global(spec.dtype.type)}({name})")
                self.write_body(self.plan.steps)
            with self.write_block(f"except {self.bind_global(self.memory_errors)} as error"):
                message = self.bind_global(f"{self.device.name} is out of memory: ")
                self.write_line(f"raise {self.bind_global(GaiaError)}({message} + str(error)) from None")
            self.write_line(f"return ({join_names([f'{name}_array' for name in self.plan.results])})")
        exec(compile("\n".join(self._lines), "<gaia launcher>", "exec"), self._globals)
        launch: Launcher = self._globals["launch"]
        return launch

    def write_body(self, steps: Steps) -> None:
        self.write_steps(steps)

    def write_steps(self, steps: Steps) -> None:
        for step in steps:
            self.write_step(step)

    def write_step(self, step: Step) -> None:
        match step:
            case plan.ScalarStep(name, dtype, str() as source):
                self.write_line(f"{name} = {source}.astype({self.bind_global(dtype)})")
            case plan.ScalarStep(name, dtype, literal):
                self.write_line(f"{name} = {self.bind_global(np.asarray(literal).astype(dtype)[()])}")
            case plan.CheckStep(code):
                messages = self.bind_global(self.plan.check_messages)
                self.write_line(f"if {code}: raise {self.bind_global(make_check_error)}({messages}[{code} - 1])")
            case plan.AssignStep(names, values):
                self.write_line(f"({join_names(names)}) = ({join_names(values)})")
            case plan.CallbackStep(callback):
                self.write_line(f"{self.bind_global(callback)}()")
            case plan.ForStep(counter, dtype, bounds, body, location_prefix):
                counters = (
                    f"{self.bind_global(_make_loop_range)}({join_names(bounds)}{self.bind_global(location_prefix)})"
                )
                insert_fence, queue = self.get_fence()
                counters = f"{self.bind_global(LoopThrottle(insert_fence))}.iterate({counters}, {queue})"
                with self.write_block(f"for {counter} in map({self.bind_global(dtype.type)}, {counters})"):
                    self.write_steps(body)
            case plan.WhileStep(before, condition, after):
                with self.write_block("while True"):
                    self.write_steps(before)
                    self.write_line(f"if not {condition}: break")
                    self.write_steps(after)
            case plan.IfStep(condition, then, otherwise):
                with self.write_block(f"if {condition}"):
                    self.write_steps(then)
                with self.write_block("else"):
                    self.write_steps(otherwise)
            case _:
                self.write_device_step(step)

    @abstractmethod
    @contextmanager
    def write_call_scope(self, parameters: list[Name]) -> Iterator[None]:
        """Write the code before and after the steps."""

    @abstractmethod
    def get_fence(self) -> tuple[InsertFence, Name]:
        """Return the function that inserts a fence for a loop, and the generated name of the queue that it takes."""

    @abstractmethod
    def write_argument(self, index: int, name: Name) -> None:
        """Write the assignment of the buffer `name` from the array of argument `index`."""

    @abstractmethod
    def write_device_step(self, step: Step) -> None:
        """Write a step that accesses device memory."""
