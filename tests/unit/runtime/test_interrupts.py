"""A long loop must reach the host often, and queue little ahead of the device, so that Ctrl-C stops it."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from against_numpy import assert_matches, make_random_array

import gaia
from gaia import ops
from gaia.runtime import throttling

INTERRUPTED_PROGRAM = """
import os, signal, sys, threading
import numpy as np
import gaia

signal.signal(signal.SIGINT, signal.default_int_handler)
steps = {
    "pointwise": (lambda _, x: 3.9 * x * (1 - x), 1000),
    "several_kernels": (lambda _, x: np.sin(x + x.max()), 1 << 22),
}
for step, size in steps.values():
    function = gaia.jit(lambda x: gaia.ops.fori_loop(0, 10**13, step, x), sys.argv[1])
    call = function.bind(np.full(size, 0.3, np.float32))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        call()
    except KeyboardInterrupt:
        print(gaia.jit(np.sum, sys.argv[1])(np.ones(3, np.float32)))
"""


def step_with_record(state, x):
    state = np.tanh(state + x)
    return state, 2 * state


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("gaia.passes.loops.sink_loops.choose_chunk_length", lambda *_: 7)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("stop", [10, 24, 26])
def test_chunked_loop_counts_as_python_does(device, stop):
    expected = initial = (make_random_array(5, np.complex64) / 9, make_random_array(5, np.complex64, seed=1) / 9)
    for index in range(3, stop):
        expected = (expected[0] + index, expected[1] / 2 + expected[0])
    function = gaia.jit(lambda *state: ops.fori_loop(3, stop, lambda i, s: (s[0] + i, s[1] / 2 + s[0]), state), device)
    assert_matches(function(*initial), expected)
    assert ("scf.for" in function.lower(*initial).ir("opnode")) == (stop > 10)


@pytest.mark.usefixtures("short_chunks")
def test_chunked_scan_keeps_the_records_of_every_chunk(device):
    inputs = make_random_array((31, 6))
    states = [np.zeros(6, np.float32)]
    for x in inputs:
        states.append(step_with_record(states[-1], x)[0])
    function = gaia.jit(lambda first, inputs: ops.scan(step_with_record, first, inputs), device)
    assert_matches(function(states[0], inputs), (states[-1], 2 * np.stack(states[1:])))


@pytest.mark.parametrize("target", ["sm_90a", "opencl-gpu", "opencl-cpu"])
@pytest.mark.parametrize(("outer_count", "inner_count", "is_one_launch"), [(30, 30, True), (10**5, 10**4, False)])
def test_nested_loop_is_one_launch_only_if_short(target, outer_count, inner_count, is_one_launch):
    def iterate(_, x):
        return ops.fori_loop(0, inner_count, lambda _, x: 3.9 * x * (1 - x), x)

    lowered = gaia.jit(lambda x: ops.fori_loop(0, outer_count, iterate, x)).lower(
        make_random_array(1000), target=target
    )
    assert ("scf.for" not in lowered.ir("opnode")) == is_one_launch


@pytest.mark.parametrize("iteration_seconds", [1e-5, 1e-3, 0.2])
def test_throttle_bounds_the_queued_work(monkeypatch, iteration_seconds):
    """The device is simulated: the clock advances only when the host waits."""
    clock = {"host": 0.0, "device": 0.0}
    monkeypatch.setattr(throttling, "perf_counter", lambda: clock["host"])

    def insert_fence(_):
        end_time = clock["device"]
        return lambda: clock.update(host=end_time)

    counters = range(5, 60_000, 3)
    visited = []
    for counter in throttling.LoopThrottle(insert_fence).iterate(counters, None):
        visited.append(counter)
        clock["device"] += iteration_seconds
        assert clock["device"] - clock["host"] < 2.1 * (throttling.WINDOW_SECONDS + iteration_seconds)
    assert visited == list(counters)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
def test_sigint_stops_a_loop_and_the_next_call_works(compiled_device):
    command = [sys.executable, "-c", INTERRUPTED_PROGRAM, compiled_device]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split() == ["3.0"] * 2
