"""For `lower`: all the array work of a call that is not replayed, recorded as one program and not run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gaia.frontend.capture import is_traceable_array
from gaia.frontend.errors import TraceAbort, get_user_location
from gaia.frontend.retrace.hooks import Hooks
from gaia.frontend.retrace.inference import ArrayType
from gaia.frontend.retrace.lazy_values import LazyContainer, StoredArray, is_lazy, list_lazy_arrays
from gaia.frontend.retrace.programs import Segment
from gaia.frontend.retrace.tape import Tape
from gaia.frontend.retrace.transfers import Transfers
from gaia.frontend.trees import unpack_container


class _UnboundedTape(Tape):
    """It never runs. Every array counts as being on a device, so that no operation is left to NumPy."""

    def flush(self) -> None:
        pass

    def _compute_results(self) -> None:
        raise TraceAbort("the function needs the contents of an array", get_user_location())

    def import_argument(self, value: Any) -> Any:
        if (opened := unpack_container(value)) is not None:
            items = list(map(self.import_argument, opened[1]))
            return LazyContainer(type(value), opened[0], items) if any(map(is_lazy, items)) else value
        if not is_traceable_array(value):
            return value
        self._inputs.append(value)
        array = StoredArray(ArrayType.describe(value), True, self._compute_results)
        self._results[array] = -len(self._inputs)
        return array

    def finish(self, result: Any) -> tuple[Callable[..., Any], list[Any]]:
        outputs = tuple(map(self._find_register, list_lazy_arrays(result)))
        inputs = [operand.device_array if is_lazy(operand) else operand for operand in self._inputs]
        return Segment(tuple(self.steps), (), outputs).as_function(), inputs


def record_single_program(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """A pure function, and its arguments: the arrays of the call, and then host values. Or else `TraceAbort`."""
    transfers = Transfers()
    tape = _UnboundedTape(transfers)
    if (rewritten := Hooks(tape, transfers).rewrite(function)) is None:
        raise TraceAbort("the function has no source", get_user_location())
    positional = list(map(tape.import_argument, args))
    return tape.finish(
        rewritten(*positional, **{name: tape.import_argument(argument) for name, argument in kwargs.items()})
    )
