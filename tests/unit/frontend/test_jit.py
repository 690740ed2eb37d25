"""Arguments, results, aliasing and errors of `gaia.jit`."""

import collections
import dataclasses
import math
import operator
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from against_numpy import assert_matches, check_against_numpy, make_random_array
from counting import count_traces
from scipy import special

import gaia

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Particle:
    position: np.ndarray
    mass: float

    def momentum(self, dt):
        return self.position * self.mass / dt


@gaia.jit
def doubled(x):
    return x * 2


def undecorated(x):
    return x + 1


@pytest.fixture
def traces():
    with count_traces() as calls:
        yield calls


def test_trees_and_keywords(device):
    def function(pair, *rest, options, scale=2, label="none"):
        values = [pair.first * scale, {"sum": pair.second[0] + rest[0], "nothing": None}]
        return Pair(values, (Particle(options["p"].momentum(0.5), 1.5), label, scale))

    x = make_random_array(3)
    result = gaia.jit(function, device=device)(Pair(x, [x]), x, options={"p": Particle(x, 2.0)}, label="a")
    assert_matches(result.first, [x * 2, {"sum": x + x, "nothing": None}])
    assert_matches(result.second, (Particle(x * 4, 1.5), "a", 2))


def test_jitted_function_inside_another_joins_its_program():
    outer = gaia.jit(lambda x: doubled(x) + gaia.jit(undecorated)(x))
    assert_matches(outer(x := make_random_array(3)), x * 2 + (x + 1))
    assert len(outer.lower(x, target="sm_80").kernels) == 1


def test_floats_are_run_time_values_and_ints_are_static(traces):
    f = gaia.jit(
        lambda x, dt, n: x * (math.sqrt(dt) / 2 + np.exp(-dt)).astype("f4") * n if dt > 0 else x, "interpreter"
    )
    x = make_random_array(3)
    for dt in (0.25, 4.0, 9.0):
        assert_matches(f(x, dt, 2), x * np.float32(dt**0.5 / 2 + np.exp(-dt)) * 2)
    assert len(traces) == 1
    assert_matches(f(x, -1.0, 2), x)
    f(x, 1.0, 3), f(x, 1.0, np.int32(3)), f(x, 1.0, np.int32(4)), f(x, 2.0, 2)
    assert len(traces) == 4


def test_float_that_sets_a_size_is_guarded_on_the_size(traces):
    f = gaia.jit(lambda dt: np.arange(int(1 / dt)) * dt, "interpreter")
    for dt in (0.3, 0.31, 0.2, 0.3):
        assert_matches(f(dt), np.arange(int(1 / dt)) * dt)
    assert len(traces) == 2


def test_equal_values_of_other_types_are_told_apart():
    f = gaia.jit(lambda x, n: x + n, device="interpreter")
    assert [f(np.array([True]), n).dtype.kind for n in (1, True, 1.0, 1j, np.uint8(1))] == list("ibfcu")


def test_scalars_come_back_as_numpy_gives_them(device):
    check_against_numpy(
        device, lambda x, a: (x.sum(), x[0], x[..., 0], a * 2, float(x[1]), np.zeros(())), make_random_array(3), 1.5
    )


def test_views_alias(device):
    def function(x):
        y = np.zeros((4, 6), x.dtype)
        flat, corner, turned = y.reshape(-1), y[:2, ::2], y.T
        flat[3:9] = x
        corner += 10
        turned[1:3, 2:] = corner[:, :2]
        element, copy = y[0, 4], y.T.reshape(-1)
        y[0] *= 2
        copy[0] = element
        z = x.astype(np.complex64)
        z.imag[::2] = 1
        x.view(np.int32)[0] = 0
        return y, flat, corner, element, copy, z

    check_against_numpy(device, function, make_random_array(6))


def test_scalar_is_rebound_by_an_in_place_operator(device):
    def function(x):
        total = before = x[0]
        total += 1
        return total, before

    check_against_numpy(device, function, make_random_array(3))


def add_in_place(target, source):
    target += source
    target[0] = source[-1]
    return target


@pytest.mark.parametrize(
    "views",
    [
        lambda b: (b[0], b[1]),
        lambda b: (b[:, 1], b[0]),
        lambda b: (b, b),
        lambda b: (b, b.T),
        lambda b: (b[0, 1:], b[0, :-1]),
        lambda b: (b[::-1, 0], b[:, 1]),
        lambda b: (b[1:4, 1:4], b[2:5, 0:3]),
        lambda b: (b[:, ::2].T, np.broadcast_to(b[1], (3, 5))),
    ],
)
def test_writes_reach_the_caller_through_any_view(device, views):
    ours, theirs = make_random_array((5, 5)), make_random_array((5, 5))
    target, source = views(ours)
    assert gaia.jit(add_in_place, device=device)(target, source) is target
    add_in_place(*views(theirs))
    assert_matches(ours, theirs)


def test_function_takes_overlapping_and_disjoint_arguments(device):
    f = gaia.jit(add_in_place, device=device)
    for start in (8, 0, 4, 8, 12, 4):
        ours, theirs = make_random_array(20), make_random_array(20)
        f(ours[:8], ours[start : start + 8]), add_in_place(theirs[:8], theirs[start : start + 8])
        assert_matches(ours, theirs)


def test_resident_array_passed_twice(device):
    ours, theirs = gaia.to_device(make_random_array(5), device), make_random_array(5)
    assert gaia.jit(add_in_place)(ours, ours) is ours
    assert_matches(np.asarray(ours), add_in_place(theirs, theirs))


def test_resident_arguments_beside_captured_and_constant_arrays(device):
    def function(x):
        return x * np.hanning(300) + captured

    captured, x = make_random_array(300, np.float64), make_random_array(300, np.float64, seed=1)
    result = gaia.jit(function)(gaia.to_device(x, device))
    assert isinstance(result, gaia.DeviceArray)
    assert_matches(np.asarray(result), function(x))


def test_results_are_new_arrays(device):
    x = make_random_array(4)
    results = gaia.jit(lambda x: (x, x[1:], x + 0, x + 0), device=device)(x)
    assert not any(np.shares_memory(each, other) for n, each in enumerate(results) for other in (x, *results[:n]))


def test_arguments_take_any_byte_order_and_alignment(device):
    unaligned = np.frombuffer(bytearray(17), np.float32, 4, 1)
    swapped = np.arange(4, dtype=">f4")
    gaia.jit(add_in_place, device=device)(unaligned, swapped)
    gaia.jit(add_in_place, device=device)(swapped, unaligned)
    assert (unaligned.tolist(), swapped.tolist()) == ([3, 1, 2, 3], [3, 2, 4, 6])


def test_torch_in_and_torch_out(device):
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0).reshape(2, 3)
    assert torch.equal(gaia.jit(lambda x: np.cumsum(x, 0), device=device)(x.T), x.T.cumsum(0))


def test_array_namespace(device):
    def function(x):
        xp = x.__array_namespace__()
        return xp.concat([xp.zeros(2, dtype=xp.float32), xp.acos(xp.clip(x, -1, 1))]) * xp.linalg.vector_norm(x)

    check_against_numpy(device, function, make_random_array(3))


def test_constant_work_is_computed_while_tracing(device):
    def function(x):
        grid = np.linspace(0, 1, 300)
        if grid[1] - grid[0] < 0.01:
            x = x @ np.linalg.inv(np.eye(3) * 2)
        for row in np.flatnonzero(np.arange(3) % 2 == 0):
            x[row] += np.hanning(300)[100:103] + np.random.default_rng(0).random(3)
        return x

    check_against_numpy(device, function, make_random_array((3, 3)))


def test_threads_share_one_compilation(device, traces):
    f = gaia.jit(lambda x, a: np.cumsum(x * a), device)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda a: f(np.ones(50), float(a))[-1], range(64)))
    assert (results, len(traces)) == ([50.0 * a for a in range(64)], 1)


def test_pickling():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    f = gaia.jit(undecorated, device="interpreter")
    f(make_random_array(2))
    copy = pickle.loads(pickle.dumps(f))
    assert (copy.device, copy(np.zeros(1)).tolist()) == ("interpreter", [1])


def test_ops_have_the_users_line():
    def function(x):
        y = np.exp(x)
        return y.sum()

    text, first = (
        gaia.jit(function).lower(make_random_array(3), target="sm_80").ir("tensorop", locations=True),
        function.__code__.co_firstlineno,
    )
    for name, line in (("exp", first + 1), ("sum", first + 2)):
        assert any(name in each and f'test_jit.py":{line}:' in each for each in text.splitlines())


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, gaia.GaiaError, "np.where, gaia.ops.cond"),
        (lambda x: x[x > 0], gaia.GaiaError, "depends on data.*np.where"),
        (lambda x: np.nonzero(x), gaia.GaiaError, "numpy.nonzero.*depends on data"),
        (lambda x: len(np.where(x)[0]), gaia.GaiaError, r"depends on data.*np.where\(mask, x, y\)"),
        (lambda x: x[np.where(x)], gaia.GaiaError, "depends on data: reduce it"),
        (lambda x: x[np.where(x)[::-1]].sum(), gaia.GaiaError, "depends on data"),
        (lambda x: x[0, operator.iadd(np.flatnonzero(x[0]), 1)].sum(), gaia.GaiaError, "depends on data"),
        (lambda x: np.subtract.reduceat(x, [0]), gaia.GaiaError, "use subtract.reduce on slices"),
        (lambda x: np.bincount(x[0].astype(int)), gaia.GaiaError, "minlength"),
        (lambda x: x[: x.argmax()], gaia.GaiaError, "slice bound"),
        (lambda x: np.linalg.svd(x), gaia.GaiaError, "cannot compile numpy.linalg.svd"),
        (lambda x: x.tobytes(), gaia.GaiaError, "ndarray.tobytes"),
        (lambda x: x.astype(np.longdouble), gaia.GaiaError, "no arrays of"),
        (lambda x: x + np.random.rand(3), gaia.GaiaError, "numpy.random.rand is not known to be pure"),
        (lambda x: x + np.random.default_rng().random(3), gaia.GaiaError, "random numbers"),
        (lambda x: x + np.random.RandomState().rand(3), gaia.GaiaError, "random numbers"),
        (lambda x: special.softmax(x), gaia.GaiaError, "cannot compile scipy.special.*softmax"),
        (lambda x: np.pad(x, 1, max), gaia.GaiaError, "numpy.pad with mode"),
        (lambda x: np.pad(x, 1, "edge", constant_values=2), ValueError, "does not take constant_values"),
        (lambda x: setattr(x, "shape", (9,)), gaia.GaiaError, "use reshape"),
        (lambda x: (y := x.T + x.T, y.reshape(-1).fill(0), y + 1), gaia.GaiaError, "memory order"),
        (lambda x: x + x[:2, :2], ValueError, r"\[3, 3\] and \[2, 2\] do not broadcast"),
        (lambda x: x.reshape(4), ValueError, "cannot reshape"),
        (lambda x: x[3], IndexError, "index 3 is out of bounds"),
        (lambda x: x & x, TypeError, "bitwise_and"),
        (lambda x: np.add(x, 1j, out=x), TypeError, "cannot cast"),
        (lambda x: x.astype(np.uint8) + 300, OverflowError, "300"),
        (lambda x: np.broadcast_to(x, (2, 3, 3)).fill(0), ValueError, "read-only"),
    ],
)
def test_errors_name_the_cause_and_the_line(function, kind, message):
    with pytest.raises(kind, match=rf"test_jit.py:{function.__code__.co_firstlineno}: .*{message}") as raised:
        gaia.jit(function, device="interpreter", strict=True)(make_random_array((3, 3)))
    assert isinstance(raised.value, gaia.GaiaError)


def test_users_own_errors_pass_unchanged():
    def function(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match=r"^mine$"):
        gaia.jit(function)(make_random_array(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i, 0],
        lambda x, i: x[0, i],
        lambda x, i: x[i[0]],
        lambda x, i: np.take_along_axis(x, i[None], 1),
        lambda x, i: np.add.at(x, (0, i), 1),
        lambda x, i: np.bincount(i, minlength=3),
        lambda x, i: np.add.reduceat(x, 2 - i),
        lambda x, i: i[i > 0][1],
        lambda x, i: i[i > 0][-2],
    ],
)
def test_index_out_of_range_raises_from_the_call(device, function):
    with pytest.raises(IndexError, match=f"test_jit.py:{function.__code__.co_firstlineno}:"):
        gaia.jit(function, device=device)(make_random_array((3, 3)), np.array([3]))


def test_early_check_holds_on_every_call_of_a_long_program(device):
    def layers(table, tokens):
        x = table[tokens]
        for _ in range(6):
            x = np.tanh(x - x.mean(0) + x.mean(1, keepdims=True))
        return x

    function, table = gaia.jit(layers, device=device), make_random_array((9, 300))
    for last in (0, 1, 2, 3, 4, 9, 5, 6, -10, 7):
        tokens = np.array([*range(9), last] * 4)
        with nullcontext() if 0 <= last < 9 else pytest.raises(IndexError):
            np.testing.assert_allclose(function(table, tokens), layers(table, tokens % 9), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda n: 2**n, lambda n: n[n > 0].max(), lambda n: np.nanargmin(np.sqrt(n)), lambda n: np.choose(n, [3, 4])],
)
def test_bad_value_raises_numpys_error_from_the_call(device, function):
    with pytest.raises(ValueError, match=rf"test_jit.py:{function.__code__.co_firstlineno}: [a-z]"):
        gaia.jit(function, device=device)(np.array([-1, -2]))
    check_against_numpy(device, function, np.array([1, 0]))


def test_call_keeps_no_argument_alive(device):
    f, x = gaia.jit(lambda x: x[1:] * 2, device=device), make_random_array(4)
    reference = weakref.ref(x)
    f(x)
    del x
    assert reference() is None


def test_unknown_option_is_named():
    with pytest.raises(gaia.GaiaError, match="no option 'fast'"):
        gaia.jit(undecorated, fast=True)


@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize("length", [5, 40])
def test_infinite_tap_does_not_meet_the_padding(mode, length):
    def function(x, taps):
        return np.convolve(x, taps, mode), np.correlate(x, taps, mode), np.correlate(taps, x, mode)

    x, taps = np.arange(1.0, length + 1), np.array([np.inf, 2, 3, 4])
    np.testing.assert_array_equal(gaia.jit(function, "interpreter")(x, taps), function(x, taps))
    np.testing.assert_array_equal(gaia.jit(function, "interpreter", dynamic={"x": 0})(x, taps), function(x, taps))
