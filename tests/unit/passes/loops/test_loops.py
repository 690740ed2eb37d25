"""Loops that move into their kernels, and the one-pass forms of long rows, against the same code on NumPy."""

import numpy as np
import pytest
from scheduled import run_scheduled

import gaia
from gaia import ops


def on_gpu_schedules(function, device, *arguments):
    """A CPU runs the schedules of an NVIDIA GPU."""
    return run_scheduled(function, arguments, device, "sm_80")[0]


def pendulums(angle, speed):
    def step(number, state):
        angle, speed = state
        speed = speed - 0.01 * np.sin(angle) + 1e-4 * number
        return angle + 0.01 * speed, speed

    return ops.fori_loop(3, 90, step, (angle, speed))


def smooth(decay, x, first):
    def step(h, inputs):
        h = inputs[0] * h + inputs[1]
        return h, 2 * h

    return ops.scan(step, first, (decay, x))


def stepped(decay, x, first):
    h, record = first, np.empty_like(x)
    with np.errstate(all="ignore"):
        for number in range(len(x)):
            h = decay[number] * h + x[number]
            record[number] = 2 * h
    return h, record


def test_independent_points_step_inside_one_kernel(device):
    angle, speed = (np.random.default_rng(seed).standard_normal((31, 17)) for seed in (0, 1))
    compiled = gaia.jit(pendulums, device=device)
    assert len(compiled.lower(angle, speed, target="opencl-cpu").kernels) == 1
    assert "scf.for" not in compiled.lower(angle, speed, target="sm_90a").ir("opnode")
    np.testing.assert_allclose(compiled(angle, speed), pendulums(angle, speed), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.complex64, np.int32])
def test_state_keeps_its_type_between_steps(device, dtype):
    x = (np.random.default_rng(0).standard_normal((40, 9)) * 4).astype(dtype)
    arguments = np.full_like(x, -1), x, x[0].copy()
    for found, expected in zip(gaia.jit(smooth, device=device)(*arguments), stepped(*arguments), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_loop_whose_points_read_each_other_stays_on_the_host(device):
    def mix(x):
        return ops.fori_loop(0, 5, lambda _, x: x + x[::-1] * np.arange(6), x)

    np.testing.assert_array_equal(gaia.jit(mix, device=device)(np.arange(6)), mix(np.arange(6)))


@pytest.mark.parametrize("shape", [(700, 37), (40_000,)])
def test_linear_recurrence_is_a_scan(device, shape):
    generator = np.random.default_rng(0)
    arguments = generator.uniform(-1, 1, shape), generator.standard_normal(shape), np.ones(shape[1:])
    assert "opnode.prefix affine" in gaia.jit(smooth).lower(*arguments, target="sm_80").ir("opnode")
    for found, expected in zip(on_gpu_schedules(smooth, device, *arguments), stepped(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("trouble", ["growth", "infinity"])
def test_recurrence_that_a_scan_would_spoil_is_stepped(device, trouble):
    decay, x = np.full((600, 3), 0.25, np.float32), np.zeros((600, 3), np.float32)
    if trouble == "growth":
        decay[:] = 2  # The product of the factors overflows, while the state stays 0.
    else:
        x[5] = np.inf  # The product of the factors underflows, while the state stays infinite.
    arguments = decay, x, np.zeros(3, np.float32)
    for found, expected in zip(on_gpu_schedules(smooth, device, *arguments), stepped(*arguments), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_online_softmax_keeps_the_special_rows(device):
    def softmax(x):
        with np.errstate(all="ignore"):
            e = np.exp(x - x.max(-1, keepdims=True))
            return e / e.sum(-1, keepdims=True)

    x = np.random.default_rng(0).standard_normal((60, 33_000), np.float32) * 5
    x[0], x[1, :-2], x[2, 7], x[3, 9] = -np.inf, -np.inf, np.inf, np.nan
    assert "opnode.accumulate softmax" in gaia.jit(softmax).lower(x, target="sm_80").ir("opnode")
    np.testing.assert_allclose(on_gpu_schedules(softmax, device, x), softmax(x), rtol=2e-6)
