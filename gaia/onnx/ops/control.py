"""Branches and loops. A subgraph arrives as a function from its inputs to the list of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.elements import BOOL, I64
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.trace import Known
from gaia.frontend.values import Value, as_array, full
from gaia.onnx.ops.table import to_static_scalar, translates

Subgraph = Callable[..., list[Value]]


def _is_static(value: Value) -> bool:
    return isinstance(value, np.ndarray) or value.known is Known.NOW


def _to_tracers(values: Sequence[Value]) -> list[Value]:
    return [as_array(value) for value in values]


@translates("If")
def if_(condition: Value, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    if _is_static(condition):
        return (then_branch if to_static_scalar(condition) else else_branch)()
    return ops.cond(condition, lambda: _to_tracers(then_branch()), lambda: _to_tracers(else_branch()))


@translates("Loop")
def loop(count: Value, condition: Value = None, *initial: Value, body: Subgraph, outputs: int) -> Any:
    """If `condition` is None, the condition that `body` returns is ignored."""
    state_count = len(initial)
    initial_condition = np.ones((), BOOL) if condition is None else condition.reshape(())
    if outputs > state_count:
        if count is None:
            raise make_unsupported_error("scan outputs with no trip count, as their shape depends on data")
        trip_count = max(to_static_scalar(count), 0) if to_static_scalar(initial_condition) else 0
        return _scan_counted_loop(trip_count, condition is not None, initial, body)

    def run_iteration(state: list[Value]) -> list[Value]:
        next_condition, *next_state = body(*state)
        return _to_tracers(
            [state[0] + 1, initial_condition if condition is None else next_condition.reshape(()), *next_state]
        )

    def should_continue(state: list[Value]) -> Value:
        return state[1] if count is None else state[1] & (state[0] < count.reshape(()))

    return ops.while_loop(should_continue, run_iteration, _to_tracers([full((), 0, I64), initial_condition, *initial]))[
        2:
    ]


def _scan_counted_loop(trip_count: int, may_stop: bool, initial: Sequence[Value], body: Subgraph) -> list[Value]:
    def run_iteration(state: list[Value], _: None) -> tuple[list[Value], list[Value]]:
        next_condition, *results = body(state[0], np.ones((), BOOL), *state[1:])
        if may_stop and not (_is_static(next_condition) and to_static_scalar(next_condition)):
            raise make_unsupported_error("scan outputs of a loop that may stop early, as their shape depends on data")
        return _to_tracers([state[0] + 1, *results[: len(initial)]]), _to_tracers(results[len(initial) :])

    state, scan_outputs = ops.scan(run_iteration, _to_tracers([full((), 0, I64), *initial]), length=trip_count)
    return [*state[1:], *scan_outputs]


def _apply_directions(arrays: Sequence[Value], directions: Sequence[int]) -> list[Value]:
    return [x[::-1] if backward else x for x, backward in zip(arrays, directions or [0] * len(arrays), strict=True)]


@translates("Scan")
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> list[Value]:
    if opset < 9:
        raise make_unsupported_error("the batched form of opset 8")
    state_count = len(inputs) - num_scan_inputs

    def run_iteration(state: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        results = _to_tracers(body(*state, *elements))
        return results[:state_count], results[state_count:]

    axes = scan_input_axes or [0] * num_scan_inputs
    sequences = [np.moveaxis(x, axis, 0) for x, axis in zip(_to_tracers(inputs[state_count:]), axes, strict=True)]
    state, stacks = ops.scan(
        run_iteration, _to_tracers(inputs[:state_count]), _apply_directions(sequences, scan_input_directions)
    )
    pairs = zip(_apply_directions(stacks, scan_output_directions), scan_output_axes or [0] * len(stacks), strict=True)
    return [*state, *(np.moveaxis(stack, 0, axis) for stack, axis in pairs)]
