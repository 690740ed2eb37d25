"""A function that cannot be replayed runs its Python once in each call, and its array work as cached programs."""

import dataclasses
import itertools
import linecache
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import entry_points
import mixed_programs
import numpy as np
import pytest
import python_programs
from against_numpy import assert_matches, make_random_array
from counting import count_compilations, count_traces
from deferral import defer_all_operations
from scipy import linalg

import gaia
from gaia import ops
from gaia.frontend.retrace.tape import MIN_DEFERRED_ELEMENTS

pytestmark = pytest.mark.filterwarnings("ignore::gaia.FallbackWarning")

PROGRAMS_PER_TEST = 20


@dataclasses.dataclass
class Parameters:
    weights: object
    step: int = 0


def get_line(function, offset=0):
    return rf"test_retrace.py:{function.__code__.co_firstlineno + offset}: "


@pytest.mark.parametrize("first_seed", range(0, 300, PROGRAMS_PER_TEST))
def test_generated_programs_match_undecorated(first_seed):
    for seed in range(first_seed, first_seed + PROGRAMS_PER_TEST):
        python_programs.check_program(seed, "interpreter")


@pytest.mark.parametrize("name", mixed_programs.PROGRAMS)
def test_mixed_program_matches_undecorated(name):
    mixed_programs.check_program(name, "interpreter")
    with defer_all_operations():
        mixed_programs.check_program(name, "interpreter")


def test_warning_names_line_and_reason_once():
    def add_noise(x):
        y = x * 2
        return y + np.random.normal(size=y.shape)

    jitted = gaia.jit(add_noise, "interpreter")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in range(1, 20):
            jitted(make_random_array(size))
    (warning,) = caught
    assert (warning.category, warning.lineno) == (gaia.FallbackWarning, add_noise.__code__.co_firstlineno + 2)
    assert "numpy.random.normal is not known to be pure" in str(warning.message)


def test_strict_error_passes_handlers_and_precedes_effects():
    log = []

    def invert(x):
        log.append(x)
        try:
            return np.linalg.inv(x)
        except Exception:
            return x

    with pytest.raises(gaia.GaiaError, match=r"test_retrace.py:\d+: .*cannot compile numpy.linalg.inv"):
        gaia.jit(invert, "interpreter", strict=True)(np.eye(2))
    assert not log


def test_bare_except_in_a_retry_loop_terminates():
    def draw(x, rng):
        while True:
            try:
                return x + rng.integers(9)
            except:  # noqa: E722
                continue

    x = make_random_array(2)
    assert_matches(gaia.jit(draw, "interpreter")(x, np.random.default_rng(0)), draw(x, np.random.default_rng(0)))


def test_large_arrays_run_as_one_program_with_host_values_as_arguments(device):
    def step(x, rng, counter):
        drift = rng.standard_normal(x.shape) * rng.random() + next(counter)
        return np.tanh(x * drift + 1) - np.mean(x * x)

    jitted = gaia.jit(step, device)
    x = make_random_array(MIN_DEFERRED_ELEMENTS, np.float64)
    ours, theirs = ((x, np.random.default_rng(0), itertools.count()) for _ in range(2))
    with count_compilations() as builds:
        for _ in range(6):
            assert_matches(jitted(*ours), step(*theirs))
    assert len(builds) == 1


def test_pending_work_reads_an_array_before_it_is_overwritten():
    buffer = np.ones(4)

    def refill():
        for value in range(3):
            buffer.fill(value)
            yield buffer

    def accumulate(x, batches):
        total = x * 0
        for batch in batches:
            total = total + batch * 2
        doubled = x * 2
        buffer[:] = -1
        return total, doubled

    with defer_all_operations():
        assert_matches(gaia.jit(accumulate, "interpreter")(buffer, refill()), (np.full(4, 6.0), np.full(4, 4.0)))


def test_stored_and_passed_values_are_numpy_arrays():
    state = types.SimpleNamespace()

    def store(x):
        y = np.exp(x) + 1
        state.y, state.items = y, [y, (y[1:], type(y))]
        return y

    with defer_all_operations():
        result = gaia.jit(store, "interpreter")(make_random_array(3))
    assert result is state.y is state.items[0]
    assert state.items[1][0].base is result or np.shares_memory(state.items[1][0], result)
    assert state.items[1][1] is type(result) is np.ndarray


def test_device_arguments_stay_on_the_device_between_host_calls(device, monkeypatch):
    def relax(u, parameters, log):
        for _ in range(3):
            u[1:-1] += ops.relu(u[2:] - u[:-2]) * parameters.weights[1:-1]
            log.append(float(abs(u).max()))
        return u, {"total": u.sum(axis=0, keepdims=True)}["total"].shape, np.cumsum(u * 2)

    u, weights = make_random_array(9), make_random_array(9, seed=1)
    resident, log, expected_log = gaia.to_device(u, device), [], []
    downloads = []
    to_host = gaia.frontend.retrace.lazy_values.to_host
    monkeypatch.setattr("gaia.frontend.retrace.lazy_values.to_host", lambda x: downloads.append(x.size) or to_host(x))
    same, shape, sums = gaia.jit(relax)(resident, Parameters(gaia.to_device(weights, device)), log)
    _, _, expected_sums = relax(u, Parameters(weights), expected_log)
    assert (same is resident, shape, type(sums), set(downloads)) == (True, (1,), gaia.DeviceArray, {1})
    assert_matches([np.asarray(resident), np.asarray(sums)], [u, expected_sums])
    np.testing.assert_allclose(log, expected_log, rtol=1e-6)


def test_host_writes_reach_device_arguments_and_their_containers(device):
    def update(parameters, x, rng):
        rng.shuffle(x)
        parameters.weights = linalg.solve(parameters.weights + 3 * np.eye(3), x) * captured[::-1]
        parameters.step += 1
        return x, x[0] + parameters.weights

    x, weights, captured = make_random_array(3), make_random_array((3, 3)), make_random_array(3, seed=2)
    theirs = Parameters(weights)
    ours, resident = Parameters(gaia.to_device(weights, device)), gaia.to_device(x.copy(), device)
    expected = update(theirs, x, np.random.default_rng(1))
    captured = gaia.to_device(captured, device)
    actual = gaia.jit(update)(ours, resident, np.random.default_rng(1))
    assert (actual[0] is resident, ours.step, type(ours.weights)) == (True, 1, gaia.DeviceArray)
    assert_matches([np.asarray(each) for each in (*actual, ours.weights)], [*expected, theirs.weights])


def test_torch_arguments_act_as_numpy_arrays(device):
    torch = pytest.importorskip("torch")

    def scale(x, factors):
        x *= next(factors)
        return np.linalg.inv(x).max(-1)

    x = torch.eye(2)
    assert torch.equal(gaia.jit(scale, device)(x, iter([4.0])), torch.full((2,), 0.25))
    assert torch.equal(x, torch.eye(2) * 4)


def test_stale_source_is_not_used():
    filename = "<edited-cell>"
    namespace = {}
    exec(compile("def add(x, log):\n    log.append(1)\n    return x + 1\n", filename, "exec"), namespace)
    linecache.cache[filename] = (0, None, ["def add(x, log):\n", "    log.append(1)\n", "    return x + 2\n"], filename)
    with defer_all_operations():
        assert gaia.jit(namespace["add"], "interpreter")(np.zeros(1), []).tolist() == [1]
    del linecache.cache[filename]


def test_counter_argument_stops_causing_traces():
    jitted, log = gaia.jit(lambda x, step, log: log.append(step) or x, "interpreter"), types.SimpleNamespace()
    log.append = [].append
    with count_traces() as traces:
        for step in range(500):
            jitted(make_random_array(1), step, log)
    assert len(traces) < 20


def test_replay_resumes_after_lazy_initialization():
    cache = {}

    def weigh(x):
        if "window" not in cache:
            cache["window"] = np.hanning(len(x))
        return x * cache["window"]

    jitted, x = gaia.jit(weigh, "interpreter"), make_random_array(5)
    with count_compilations() as builds:
        for _ in range(10):
            assert_matches(jitted(x), x * np.hanning(5))
    assert len(builds) == 1


def test_bind_retraces():
    counter = itertools.count()

    def shift(x):
        return x + next(counter)

    jitted = gaia.jit(shift, "interpreter")
    bound = jitted.bind(np.zeros(1))
    assert [bound()[0], bound()[0]] == [0, 1]


def test_lower_gives_the_one_program_or_the_reason():
    def perturb(x, rng):
        scaled = np.exp(x)
        return (scaled + rng.normal(size=x.shape)).sum(-1)

    def shuffle(x, rng):
        return rng.permutation(x)

    x, draws = make_random_array((2, 3), np.float64), np.random.default_rng(0).normal(size=(2, 3))
    lowered = gaia.jit(perturb).lower(x, np.random.default_rng(0), target="sm_80")
    assert_matches(gaia.compile(lowered.ir("tensorop"), "interpreter")(x, draws), perturb(x, np.random.default_rng(0)))
    with pytest.raises(gaia.GaiaError, match=get_line(shuffle, 1) + ".*Generator argument is not known to be pure"):
        gaia.jit(shuffle).lower(x, np.random.default_rng(0), target="sm_80")


def test_python_int_from_an_array_is_unbounded(device):
    def power(x):
        return int(x[0]) ** int(x[1]) + 1

    jitted = gaia.jit(power, device)
    for values in ([3, 4], [3, 50], [2, -1], [5, 2]):
        assert jitted(np.array(values)) == power(np.array(values))


def test_python_power_of_a_negative_float_is_complex(device):
    jitted = gaia.jit(lambda x: float(x[0]) ** 0.5, device)
    assert [jitted(np.array([value])) for value in (4.0, -4.0)] == [2.0, (-4.0) ** 0.5]


def test_errstate_of_the_caller_is_honored_after_replay():
    jitted = gaia.jit(lambda x: 1 / x, "interpreter")
    assert jitted(np.zeros(1))[0] == np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        jitted(np.zeros(1))


@pytest.mark.parametrize("entry_point", entry_points.ENTRY_POINTS)
def test_entry_point_replays_and_retraces(entry_point):
    entry_points.ENTRY_POINTS[entry_point]("interpreter")


def test_threads_each_run_the_function_once(device):
    def normalize(x, log):
        log.append(float(x[0]))
        return np.sqrt(x * x + 1) - x

    jitted, log = gaia.jit(normalize, device), types.SimpleNamespace(append=(values := []).append)
    arrays = [np.full(4, float(number)) for number in range(32)]
    with defer_all_operations(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: jitted(x, log), arrays))
    assert sorted(values) == list(range(32))
    assert_matches(results, [np.sqrt(x * x + 1) - x for x in arrays], roundings=4096)
