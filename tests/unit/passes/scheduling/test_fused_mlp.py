"""Narrow products in one kernel, against the same program in NumPy on float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scheduled import run_scheduled


def relu(x):
    return np.maximum(x, 0)


def mlp(x, *weights):
    for weight in weights:
        x = relu(x @ weight)
    return x


def linear_layers(x, first, bias, second, last_bias):
    return np.tanh(x @ first.T + bias) @ second.T + last_bias


def residual(x, first, second, third):
    hidden = relu(x @ first)
    return relu(hidden @ second) @ third + hidden


def gated(x, gate, up, down):
    return (np.tanh(x @ gate) * (x @ up)) @ down


def with_hidden(x, first, second):
    hidden = relu(x @ first)
    return hidden, hidden @ second


def two_runs(x, first, second):
    return mlp(mlp(x, first, second)[::-1], first, second)


def hidden_is_needed_between(x, first, second):
    hidden = relu(x @ first)
    return hidden @ second + hidden.sum(0)


PROGRAMS = {
    "four layers": (mlp, [(1000, 64), *[(64, 64)] * 4], 1),
    "odd widths": (mlp, [(301, 72), (72, 41), (41, 100), (100, 3)], 1),
    "three inputs": (mlp, [(200, 3), (3, 32), (32, 32)], 1),
    "a deep first layer": (mlp, [(130, 392), (392, 32), (32, 10)], 1),
    "a wide layer": (mlp, [(300, 32), (32, 256), (256, 32)], 1),
    "many rows": (mlp, [(40_000, 32), (32, 32), (32, 32)], 1),
    "a batch": (mlp, [(3, 50, 32), (32, 32), (32, 16)], 1),
    "linear layers": (linear_layers, [(500, 48), (96, 48), (96,), (24, 96), (24,)], 1),
    "padding is not 0": (lambda x, a, b: 1 / (abs(x @ a) + abs(a).max(0)) @ b, [(90, 32), (32, 20), (20, 20)], 2),
    "residual": (residual, [(200, 32), (32, 64), (64, 32), (32, 64)], 1),
    "gated": (gated, [(200, 64), (64, 96), (64, 96), (96, 64)], 1),
    "a hidden result": (with_hidden, [(200, 32), (32, 48), (48, 32)], 1),
    "a wide hidden result": (with_hidden, [(200, 32), (32, 160), (160, 32)], 2),
    "columns for rows": (lambda x, a, b: b @ relu(a @ x), [(32, 200), (32, 32), (32, 32)], 1),
    "two runs": (two_runs, [(200, 32), (32, 32), (32, 32)], 2),
    "rows that move": (lambda x, a, b: np.roll(relu(x @ a), 1, 0) @ b, [(200, 32), (32, 32), (32, 32)], None),
    "columns that move": (lambda x, a, b: relu(x @ a)[:, ::-1] @ b, [(200, 32), (32, 32), (32, 32)], None),
    "its own weights": (lambda x, a: (h := x @ a) @ h[:32], [(200, 32), (32, 32)], None),
    "needed between": (hidden_is_needed_between, [(200, 32), (32, 32), (32, 32)], None),
}


def check(name, dtype, device, target):
    function, shapes, kernels = PROGRAMS[name]
    generator = np.random.default_rng(0)
    arguments = [(generator.standard_normal(shape) / (6 if at else 1)).astype(dtype) for at, shape in enumerate(shapes)]
    results, tiles = run_scheduled(function, arguments, device, target)
    assert tiles.count("domain.call") == kernels if kernels else tiles.count("domain.call") > 1
    exact, error = function(*(x.astype(np.float64) for x in arguments)), 2**-6 if dtype == bfloat16 else 2**-9
    for result, expected in zip(
        *(each if isinstance(each, tuple) else [each] for each in (results, exact)), strict=True
    ):
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=error * abs(expected).max())


@pytest.mark.sampled(one_in=2, each=["name"])
@pytest.mark.parametrize(("target", "dtype"), [("sm_90a", bfloat16), ("sm_80", np.float16)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_layers_give_numpys_result(tile_device, name, target, dtype):
    check(name, dtype, tile_device, target)


def test_tiles_lower_for_any_device(compiled_device):
    check("three inputs", np.float16, compiled_device, "sm_90a")
