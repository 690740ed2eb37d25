"""RNN, GRU and LSTM. The input projection of all time steps is one matmul, and the loop is not unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gaia import ops
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.values import Value, as_array, full, iota
from gaia.graphs.table import fill_defaults
from gaia.onnx.ops.indexing import reverse_by_lengths
from gaia.onnx.ops.table import translates

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {"relu": ops.relu, "sigmoid": ops.sigmoid, "tanh": np.tanh}


@dataclass
class RecurrentCell:
    """One direction of a layer. Each step method takes the input projection `gates` and the state."""

    weight: Value
    bias: Value
    peepholes: Value
    activations: Sequence[str]
    clip: float | None

    def apply_activation(self, index: int, x: Value) -> Value:
        if (name := self.activations[index]).lower() not in _ACTIVATIONS:
            raise make_unsupported_error(f"the activation {name}")
        return _ACTIVATIONS[name.lower()](x if self.clip is None or index == 2 else np.clip(x, -self.clip, self.clip))

    def project_hidden(self, hidden: Value, gates: slice = slice(None)) -> Value:
        return hidden @ self.weight[gates].T + self.bias[gates]

    def step_rnn(self, gates: Value, hidden: Value) -> list[Value]:
        return [self.apply_activation(0, gates + self.project_hidden(hidden))]

    def step_gru(self, gates: Value, hidden: Value, linear_before_reset: int = 0) -> list[Value]:
        update_reset_rows = slice(2 * hidden.shape[1])
        candidate_rows = slice(2 * hidden.shape[1], None)
        preactivations = gates[:, update_reset_rows] + self.project_hidden(hidden, update_reset_rows)
        update, reset = np.split(self.apply_activation(0, preactivations), 2, 1)
        recurrent_term = (
            reset * self.project_hidden(hidden, candidate_rows)
            if linear_before_reset
            else self.project_hidden(reset * hidden, candidate_rows)
        )
        return [(1 - update) * self.apply_activation(1, gates[:, candidate_rows] + recurrent_term) + update * hidden]

    def step_lstm(self, gates: Value, hidden: Value, cell_state: Value, input_forget: int = 0) -> list[Value]:
        *preactivations, candidate = np.split(gates + self.project_hidden(hidden), 4, 1)

        def compute_gate(index: int, peephole_input: Value) -> Value:
            peephole_term = 0 if self.peepholes is None else self.peepholes.reshape(3, -1)[index] * peephole_input
            return self.apply_activation(0, preactivations[index] + peephole_term)

        input_gate = compute_gate(0, cell_state)
        forget_gate = 1 - input_gate if input_forget else compute_gate(2, cell_state)
        cell_state = forget_gate * cell_state + input_gate * self.apply_activation(1, candidate)
        return [compute_gate(1, cell_state) * self.apply_activation(2, cell_state), cell_state]


def _scan_direction(
    step: Callable[..., list[Value]], gates: Value, state: list[Value], lengths: Value, is_reverse: bool
) -> Any:
    def apply_direction(x: Value) -> Value:
        return x if not is_reverse else x[::-1] if lengths is None else reverse_by_lengths(x, lengths)

    def run_iteration(state: list[Value], element: tuple[Value, Value]) -> tuple[list[Value], Value]:
        next_state = step(element[0], *state)
        if lengths is None:
            return next_state, next_state[0]
        is_active = (element[1] < lengths)[:, None]
        masked_state = [np.where(is_active, *pair) for pair in zip(next_state, state, strict=True)]
        return masked_state, np.where(is_active, next_state[0], 0)

    state, outputs = ops.scan(run_iteration, state, (apply_direction(gates), iota(len(gates))))
    return apply_direction(outputs), *state


def _translate_layer(
    step: Callable[..., list[Value]],
    default_activations: Sequence[str],
    state_count: int,
    *inputs: Value,
    direction: str,
    layout: int = 0,
    activations: Sequence[str] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    output_sequence: int = 0,
    **options: Any,
) -> list[Value]:
    x, weight, recurrence, bias, lengths, *initial, peepholes = fill_defaults(inputs, *[None] * 8)
    direction_count = len(weight)
    results = []
    x = as_array(x.swapaxes(0, layout))
    activations = activations or [*default_activations] * direction_count
    bias = np.zeros((direction_count, 2 * weight.shape[1]), x.dtype) if bias is None else bias
    for index in range(direction_count):
        input_bias, recurrent_bias = np.split(bias[index], 2)
        cell = RecurrentCell(
            recurrence[index],
            recurrent_bias,
            None if peepholes is None else peepholes[index],
            activations[index * len(default_activations) :],
            clip,
        )
        state = [
            full((x.shape[1], recurrence.shape[2]), 0, x.dtype)
            if value is None
            else as_array(value.swapaxes(0, layout)[index])
            for value in initial[:state_count]
        ]
        gates = x @ weight[index].T + input_bias
        is_reverse = bool(index) or direction == "reverse"
        results.append(_scan_direction(partial(step, cell, **options), gates, state, lengths, is_reverse))
    outputs, *finals = zip(*results, strict=True)
    return [np.moveaxis(np.stack(outputs, 1), 2, 0 if layout else 2), *(np.stack(final, layout) for final in finals)]


translates.add_all(
    {
        "RNN": partial(_translate_layer, RecurrentCell.step_rnn, ["Tanh"], 1),
        "GRU": partial(_translate_layer, RecurrentCell.step_gru, ["Sigmoid", "Tanh"], 1),
        "LSTM": partial(_translate_layer, RecurrentCell.step_lstm, ["Sigmoid", "Tanh", "Tanh"], 2),
    }
)
