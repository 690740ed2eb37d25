"""Keeps the arrays that a program writes unchanged when a run-time check fails, so that the call can be retraced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from gaia import dynamic_shapes
from gaia.dialects.elements import bytes_of
from gaia.dialects.errors import CHECK_ERRORS
from gaia.dialects.program import get_host_function, get_updated_arguments
from gaia.frontend.retrace.transfers import assign_array
from gaia.frontend.runtime_checks import (
    DerivedProgram,
    build_backup_program,
    build_check_program,
    estimate_check_bytes,
    find_unproven_checks,
)
from gaia.runtime.arrays import is_on_device
from gaia.runtime.device import Launcher
from gaia.runtime.transfers import to_host

LAUNCH_COST_BYTES = 1 << 20
"""Copying so many bytes takes about as long as launching a small program and waiting for its checks."""
_CHECK_ERROR_CLASSES = {IndexError, *CHECK_ERRORS.values()}

type AtomicLauncher = Callable[..., tuple[Any, ...] | None]
"""Returns None, with every argument as it was passed, if a run-time check fails."""


def needs_rollback(module: ModuleOp) -> bool:
    """Whether `module` both updates an argument and has a check that may fail."""
    return bool(get_updated_arguments(get_host_function(module)) and find_unproven_checks(module))


def _try_launch(launch: Launcher, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """The results, or None if a run-time check fails."""
    try:
        return launch(*arguments)
    except Exception as error:
        if type(error) not in _CHECK_ERROR_CLASSES:  # The errors of a driver are subclasses of these.
            raise
        return None


def make_atomic_launcher(
    launch: Launcher,
    call: dynamic_shapes.Call,
    family: dynamic_shapes.DynamicProgramCache,
    device: str,
    jit: Callable[..., Any],
) -> AtomicLauncher:
    """Precede `launch`, which runs `call` on `device`, with the cheaper of a check program and a backup."""

    def compile_derived(build: Callable[[ModuleOp], DerivedProgram]) -> Launcher:
        """A launcher that takes all arguments of `call`."""
        module, indices = build(call.module)
        examples = [call.arguments[index] for index in indices]
        derived_call = replace(
            call, module=module, retrace=lambda sizes: build(call.retrace(sizes)).module, arguments=examples
        )
        launch_derived = family.get_derived_family(build, device).compile(derived_call).launcher(*examples)
        return lambda *arguments: launch_derived(*[arguments[index] for index in indices])

    function = get_host_function(call.module)
    updated_indices = get_updated_arguments(function)
    backup_bytes = sum(bytes_of(function.args[index]) for index in updated_indices)
    check_bytes = estimate_check_bytes(call.module, find_unproven_checks(call.module))
    if check_bytes is not None and check_bytes + LAUNCH_COST_BYTES < backup_bytes:
        check = compile_derived(build_check_program)
        return lambda *arguments: None if _try_launch(check, arguments) is None else launch(*arguments)

    def copy_host_arrays(*arguments: Any) -> tuple[Any, ...]:
        return tuple([to_host(arguments[index]).copy() for index in updated_indices])

    has_device_array = any(is_on_device(call.arguments[index]) for index in updated_indices)
    copy_arrays = compile_derived(build_backup_program) if has_device_array else copy_host_arrays
    assign_device_array = jit(assign_array, device, strict=True)

    def launch_with_backup(*arguments: Any) -> tuple[Any, ...] | None:
        backups = copy_arrays(*arguments)
        if (results := _try_launch(launch, arguments)) is None:
            for index, backup in zip(updated_indices, backups, strict=True):
                if is_on_device(array := arguments[index]):
                    assign_device_array(array, backup)
                else:
                    assign_array(to_host(array), to_host(backup))
        return results

    return launch_with_backup
