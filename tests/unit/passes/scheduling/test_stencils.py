"""Stencils of several steps are few kernels, and give the bits that NumPy gives step by step."""

from unittest import mock

import numpy as np
import pytest
from stencil_programs import PROGRAMS, generate_stencil_program, heat, make_unrolled_loop

import gaia
from gaia import ops
from gaia.passes.fusion.report import fusion_plan
from gaia.passes.scheduling.gpu import sliding_window


def inputs_of(name):
    _, shapes, dtype = PROGRAMS[name]
    generator = np.random.default_rng(0)
    noise = [generator.uniform(0, 1 if dtype[0] in "fc" else 100, (2, *shape)) for shape in shapes]
    return [(each[0] + 1j * each[1] if dtype[0] == "c" else each[0]).astype(dtype) for each in noise]


def assert_same(results, expected):
    pairs = zip(*(each if isinstance(each, tuple) else (each,) for each in (results, expected)), strict=True)
    for result, exact in pairs:
        np.testing.assert_array_equal(result, exact, strict=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_steps_in_one_kernel_give_numpys_bits(compiled_device, name):
    function, arguments = PROGRAMS[name][0], inputs_of(name)
    lowered = gaia.jit(function).lower(*arguments, target="sm_90a")
    assert "opnode.shift" in lowered.ir("opnode")
    native = "sm_90a" if compiled_device.startswith("cuda") else None
    results = gaia.compile(lowered.ir("domain"), compiled_device, target=native)(*arguments)
    assert_same(results, function(*arguments))


@pytest.mark.parametrize(
    ("name", "target", "tier"),
    [("cube", "sm_90a", "opnode"), ("coefficients", "opencl-gpu", "domain"), ("jacobi", "opencl-cpu", "domain")],
)
def test_shifts_run_wherever_they_were_planned(device, name, target, tier):
    function, arguments = PROGRAMS[name][0], inputs_of(name)
    text = gaia.jit(function).lower(*arguments, target=target).ir(tier)
    assert_same(gaia.compile(text, device)(*arguments), function(*arguments))


@pytest.mark.parametrize("seed", range(12))
def test_random_stencils(device, seed):
    function, shape = generate_stencil_program(seed)
    ours = [np.random.default_rng(seed + each).integers(0, 99, shape, np.int32) for each in range(2)]
    theirs = [each.copy() for each in ours]
    text = gaia.jit(function).lower(*ours, target="sm_90a").ir("opnode" if device == "interpreter" else "domain")
    assert_same((*gaia.compile(text, device)(*ours), *ours), (*function(*theirs), *theirs))


def test_stencil_steps_share_few_launches():
    lowered = gaia.jit(make_unrolled_loop(heat, 64)).lower(np.empty((4096, 4096), np.float32), target="sm_90a")
    assert len(lowered.kernels) <= 8
    assert len({kernel.name for kernel in lowered.kernels}) <= 2
    plan = fusion_plan(lowered.module("tensorop"), "sm_90a")
    assert [kernel.bytes_after for kernel in plan] == [2 * 4 * 4096**2] * len(lowered.kernels)


@pytest.mark.parametrize(
    "function",
    [heat, lambda u: heat(heat(u).T), lambda u: heat(np.roll(heat(u), 20, 0)), lambda u: heat(heat(u) / heat(u).max())],
)
def test_step_that_reads_far_points_ends_the_run(device, function):
    u = np.random.default_rng(0).uniform(0, 1, (64, 64)).astype(np.float32)
    text = gaia.jit(function).lower(u, target="sm_90a").ir("opnode")
    assert "opnode.shift" not in text
    assert_same(gaia.compile(text, device)(u), function(u))


def windows(x, *shape):
    return np.lib.stride_tricks.sliding_window_view(x, shape, tuple(range(-len(shape), 0)))


def depthwise(x, weight, stride=1):
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)])
    return np.einsum("nchwij,cij->nchw", windows(padded, 5, 5)[:, :, ::stride, ::stride], weight[:, 0])


def filtered(x, weight):
    rows, columns = x.shape[0] - 3, x.shape[1] - 3
    return sum(weight[i, j] * x[i : i + rows, j : j + columns] for i in range(4) for j in range(4))


WINDOWS = {
    "depthwise": (lambda x, w: ops.conv2d(x, w, padding=2, groups=16), depthwise, [(8, 16, 32, 40), (16, 1, 5, 5)]),
    "odd depthwise": (
        lambda x, w: np.maximum(ops.conv2d(x, w, stride=2, padding=2, groups=9), 0),
        lambda x, w: np.maximum(depthwise(x, w, 2), 0),
        [(9, 9, 77, 83), (9, 1, 5, 5)],
    ),
    "long filter": (lambda x, w: (windows(x, 301) * w).sum(-1), None, [(150_001,), (301,)]),
    "large window": (lambda x: windows(x, 3, 70).max((-2, -1)), None, [(400, 471)]),
    "two passes": (
        lambda x: (windows(x, 5, 5) - windows(x, 5, 5).min((2, 3), keepdims=True)).sum((2, 3)),
        None,
        [(401, 403)],
    ),
    "slices": (filtered, None, [(500, 516), (4, 4)]),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_that_slide(compiled_device, name):
    function, oracle, shapes = WINDOWS[name]
    arguments = [np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32) for shape in shapes]
    with mock.patch.object(sliding_window, "SlidingWindowConfig", wraps=sliding_window.SlidingWindowConfig) as chosen:
        tiles = gaia.jit(function).lower(*arguments, target="sm_90a").ir("domain")
    assert chosen.called
    assert_same(gaia.compile(tiles, compiled_device)(*arguments), (oracle or function)(*arguments))
