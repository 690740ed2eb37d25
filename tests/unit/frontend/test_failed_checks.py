"""A replayed call that fails a run-time check makes exactly the writes that NumPy makes before the failing line."""

from unittest import mock

import numpy as np
import pytest
from counting import count_compilations

import gaia
from gaia import ops
from gaia.frontend import rollback

pytestmark = pytest.mark.filterwarnings("error::gaia.FallbackWarning")


@pytest.fixture(params=["backup", "check_program"])
def strategy(request, monkeypatch):
    """Select each way to protect the written arrays, whatever their size."""
    monkeypatch.setattr(rollback, "LAUNCH_COST_BYTES", np.inf if request.param == "backup" else -np.inf)


def scatter_between_writes(x, operand):
    x[0] += 1
    x[operand] += 10
    x[1] += 100


def power_between_writes(x, operand):
    x[0] += 1
    x[2:4] = x[2:4] ** operand
    x[1] += 100


def division_between_writes(x, operand):
    x[0] += 1
    x[2] = 12 // int(operand[1])
    x[1] += 100


def loop_between_writes(x, operand):
    x[0] += 1
    x[2] = ops.fori_loop(0, 2, lambda step, total: total + x[operand[step]], 0)
    x[1] += 100


def scatter_accum_between_writes(x, operand):
    x[0] += 1
    x[4:] = ops.scatter_accum(x[:2], operand, 4)
    x[1] += 100


def assert_same_effects(call, function, actual, expected, operand, error_class):
    """`call` runs the jitted `function` on `actual`. The line that may fail is the second of its body."""
    if error_class is None:
        function(expected, operand)
        call()
    else:
        with pytest.raises(error_class):
            function(expected, operand)
        with pytest.raises(error_class, match=rf"^[^ ]*test_failed_checks.py:{function.__code__.co_firstlineno + 2}: "):
            call()
    np.testing.assert_array_equal(np.asarray(actual), expected)


@pytest.mark.usefixtures("strategy")
@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize(
    ("function", "invalid_operand", "error_class"),
    [
        (scatter_between_writes, [2, 8], IndexError),
        (power_between_writes, [2, -1], ValueError),
        (division_between_writes, [2, 0], ZeroDivisionError),
        (loop_between_writes, [2, -9], IndexError),
        (scatter_accum_between_writes, [2, 4], IndexError),
    ],
)
def test_failed_check_keeps_only_earlier_writes(device, is_resident, function, invalid_operand, error_class):
    jitted = gaia.jit(function, device, strict=True)
    expected = np.arange(8)
    actual = gaia.to_device(expected, device) if is_resident else expected.copy()
    for values, raised_class in [([2, 3], None), (invalid_operand, error_class), ([3, 1], None)]:
        operand = np.array(values)
        assert_same_effects(lambda y=operand: jitted(actual, y), function, actual, expected, operand, raised_class)


@pytest.mark.usefixtures("strategy")
def test_bound_call_keeps_only_earlier_writes(device):
    actual, expected = np.arange(8), np.arange(8)
    indices = np.array([2, 3])
    call = gaia.jit(scatter_between_writes, device, strict=True).bind(actual, operand=indices)
    assert_same_effects(call, scatter_between_writes, actual, expected, indices, None)
    indices[1] = 8
    assert_same_effects(call, scatter_between_writes, actual, expected, indices, IndexError)


@pytest.mark.usefixtures("strategy")
def test_dynamic_sizes_share_programs_and_keep_only_earlier_writes(compiled_device):
    def accumulate(x, indices):
        x += 1
        np.add.at(x, indices, 10)
        x *= 2

    jitted = gaia.jit(accumulate, compiled_device, strict=True, dynamic={"x": 0})
    jitted(gaia.to_device(np.arange(20), compiled_device), np.array([2, 3]))
    expected = np.arange(23)
    actual = gaia.to_device(expected, compiled_device)
    with count_compilations() as builds:
        indices = np.array([2, 22])
        assert_same_effects(lambda: jitted(actual, indices), accumulate, actual, expected, indices, None)
    assert not builds
    indices[1] = 23
    assert_same_effects(lambda: jitted(actual, indices), accumulate, actual, expected, indices, IndexError)


@pytest.mark.usefixtures("strategy")
def test_captured_and_overlapping_arrays_keep_only_earlier_writes(device):
    def run_failing_call(decorate):
        memory = np.arange(12)
        counts = np.zeros(6, int)[::2]

        def update(left, right, indices):
            counts[0] += 1
            left += right
            right[indices] = 0
            counts[1] += 1

        with pytest.raises(IndexError):
            decorate(update)(memory[:8], memory[4:], np.array([0, 8]))
        return memory.tolist(), counts.base.tolist()

    assert run_failing_call(gaia.jit(device=device, strict=True)) == run_failing_call(lambda function: function)


@pytest.mark.usefixtures("strategy")
def test_python_int_is_unbounded_in_a_function_that_writes(device):
    def multiply(x):
        x[0] += 1
        product = int(x[1]) * int(x[2])
        x[3] = product % 1000
        return product

    jitted = gaia.jit(multiply, device, strict=True)
    for factor in (7, 2**62 + 1):
        actual, expected = np.array([0, factor, 11, 0]), np.array([0, factor, 11, 0])
        assert jitted(actual) == multiply(expected)
        np.testing.assert_array_equal(actual, expected)


def test_sparse_update_makes_no_backup_of_a_large_array(compiled_device):
    def accumulate(x, indices):
        np.add.at(x, 0, 1)
        np.add.at(x, indices, 10)

    jitted = gaia.jit(accumulate, compiled_device, strict=True)
    expected = np.arange(1 << 20)
    actual = gaia.to_device(expected, compiled_device)
    indices = np.array([2, 3])
    with mock.patch.object(rollback, "build_backup_program", side_effect=AssertionError):
        assert_same_effects(lambda: jitted(actual, indices), accumulate, actual, expected, indices, None)
    indices[1] = len(expected)
    assert_same_effects(lambda: jitted(actual, indices), accumulate, actual, expected, indices, IndexError)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, indices: x[indices],
        lambda x, indices: np.add.at(x.copy(), indices, 1),
        lambda x, indices: np.add.at(x, np.clip(indices, 0, 7), 1),
        lambda x, indices: np.add.at(x, indices % 8, x[x.argmax()] ** 2),
    ],
)
def test_program_without_writes_or_unproven_checks_is_launched_directly(function):
    with mock.patch("gaia.frontend.jit.make_atomic_launcher") as make_atomic_launcher:
        gaia.jit(function, "interpreter", strict=True)(np.arange(8), np.array([2, 3]))
    make_atomic_launcher.assert_not_called()
