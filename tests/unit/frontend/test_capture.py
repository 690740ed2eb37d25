"""Nothing that a jitted function reads from outside goes stale."""

import collections.abc
import copy
import decimal
import functools
import gc
import itertools
import numbers
import types
import typing
import weakref

import numpy as np
import pytest
import scipy
from against_numpy import assert_matches
from counting import count_compilations, count_traces
from numpy import zeros

import gaia

SCALE = 2.0
WEIGHTS = np.arange(3.0)
settings = types.ModuleType("settings")
X = np.ones(3)


def helper(x):
    result = zeros(3)
    result[:] = x * SCALE + WEIGHTS
    return result


class Base:
    def apply(self, x):
        return x * SCALE


class Layer(Base):
    offset = 1.0

    def __init__(self):
        self.weights, self.options = np.arange(3.0), {"powers": [1, 2]}

    @property
    def norm(self):
        return self.weights.sum()

    def apply(self, x):
        return super().apply(x) + self.offset

    def __call__(self, x):
        return sum(self.apply(x) ** power for power in self.options["powers"]) * self.norm

    @gaia.jit
    def forward(self, x):
        return self(x)


class Affine(typing.NamedTuple):
    scale: np.ndarray
    shift: float = 1.0

    def apply(self, x):
        return x * self.scale + self.shift


LAYER = Layer()
AFFINE = Affine(np.arange(3.0))


def follows(function, *changes, device="interpreter"):
    """After each change, the jitted function still gives what the plain one gives."""
    jitted = gaia.jit(function, device=device, strict=True)
    seen = []
    for change in (lambda: None, *changes):
        change()
        assert_matches(jitted(X), expected := function(X))
        assert not any(np.array_equal(expected, earlier) for earlier in seen), "the change must show"
        seen.append(expected)


@pytest.fixture
def rebind(monkeypatch):
    return lambda name, value: lambda: monkeypatch.setitem(globals(), name, value)


def test_globals_of_a_helper(device, rebind):
    weights = np.ones(3)
    changes = rebind("SCALE", 3.0), rebind("WEIGHTS", weights), lambda: weights.fill(5), rebind("helper", np.negative)
    follows(lambda x: helper(x), *changes, device=device)


def test_captured_array_is_an_argument_and_not_a_constant():
    weights = np.ones(3)
    f = gaia.jit(lambda x: x * np.exp(weights), "interpreter")
    with count_traces() as traces:
        f(X)
        weights[:] = 0
        assert f(X).tolist() == [1, 1, 1]
        weights = np.full(3, -np.inf)
        assert f(X).tolist() == [0, 0, 0]
    assert len(traces) == 1


def test_closures_defaults_and_partials():
    factor, table, default = 1, [np.ones(3)], np.ones(3)

    def rebind_factor():
        nonlocal factor
        factor = -0.5

    inner = functools.partial(lambda x, shift, extra=default: x * factor + sum(table) + shift + extra, shift=X)
    follows(lambda x: inner(x), rebind_factor, lambda: table.append(4 * X), lambda: default.fill(9))


def test_function_that_is_reloaded_in_place():
    def scaled(x, factor=2.0):
        return x * factor

    function = gaia.jit(lambda x: scaled(x), "interpreter")
    assert function(X)[0] == 2
    scaled.__defaults__ = (3.0,)
    assert function(X)[0] == 3
    scaled.__code__ = (lambda x, factor: x + factor).__code__
    assert function(X)[0] == 4


def test_signed_zero_is_a_change():
    zero = [0.0]
    follows(lambda x: np.copysign(x, zero[0]), lambda: zero.__setitem__(0, -0.0))


def test_objects_and_modules(rebind, monkeypatch):
    layer, settings.gain = Layer(), 1
    follows(
        lambda x: layer(x) * settings.gain,
        lambda: layer.weights.fill(2),
        lambda: setattr(layer, "weights", np.ones(3) * 3),
        lambda: layer.options["powers"].append(3),
        lambda: monkeypatch.setattr(Layer, "offset", 2.0),
        lambda: setattr(settings, "gain", 5),
        rebind("SCALE", 4.0),
    )


def test_class_used_inside(rebind, monkeypatch):
    follows(lambda x: Layer()(x), rebind("SCALE", 4.0), lambda: monkeypatch.setattr(Layer, "offset", 2.0))


def test_jitted_method():
    one, other = Layer(), Layer()
    other.weights = np.ones(3) * 5
    assert_matches([one.forward(X), other.forward(X), one.forward(X)], [one(X), other(X), one(X)])


def test_contents_that_steer_the_trace_are_guarded():
    steps = np.array([1, 2])
    follows(lambda x: np.pad(x, steps[0])[: steps[1]], lambda: steps.fill(3), lambda: steps.fill(0))


def test_writes_to_a_captured_array_that_is_also_passed(device):
    state = np.zeros(4)

    @gaia.jit(device=device)
    def accumulate(x):
        state[1:] += x[:-1] + 1
        return x.sum()

    assert (accumulate(np.ones(4)), accumulate(state), state.tolist()) == (4, 13, [0, 3, 5, 5])


def test_types_keep_their_identity_and_numpy_is_not_patched():
    real_zeros = np.zeros

    def function(x, dtype=np.float32):
        import numpy

        y = numpy.zeros(2, dtype)
        y[0] = x[0]
        return y, dtype is np.float32, x.dtype == np.float64

    assert gaia.jit(function)(X)[1:] == (True, True)
    assert np.zeros is real_zeros


def test_instances_share_a_program_and_are_not_kept_alive():
    layers = [Layer() for _ in range(3)]
    references = [weakref.ref(each) for layer in layers for each in (layer, layer.weights)]
    jitted = gaia.jit(lambda layer, callback, x: callback(layer(x)), "interpreter", strict=True)
    with count_compilations() as builds:
        for layer in layers:
            assert_matches(jitted(layer, layer.apply, X), layer.apply(layer(X)))
    assert len(builds) == 1
    del layers, layer
    gc.collect()
    assert not any(reference() for reference in references)


def test_type_tests_answer_as_for_real_values():
    def describe(value):
        match value:
            case np.ndarray():
                return "array"
            case float() | np.floating():
                return "float"
            case Base():
                return "layer"

    def function(x, dt, layer):
        values = x, x[0], float(x[0]), dt, layer
        tests = np.ndarray, float, numbers.Real, Layer | None, collections.abc.Iterable, (decimal.Decimal, Base)
        answers = [isinstance(value, test) for value in values for test in tests]
        return answers, [type(value) for value in values], hasattr(x[0], "__len__"), list(vars(layer))

    for each in (function, lambda *values: list(map(describe, values))):
        assert gaia.jit(each, "interpreter", strict=True)(X, 0.5, Layer()) == each(X, 0.5, Layer())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * scipy.stats.norm.pdf(np.arange(3.0)) + scipy.special.comb(5, 2),
        lambda x: x @ scipy.linalg.expm(np.eye(3)) + scipy.signal.windows.hann(3),
        lambda x: x + np.polynomial.Polynomial([1, 2])(np.arange(3.0)) + np.finfo(x.dtype).eps,
        lambda x: x + np.random.Generator(np.random.PCG64(1)).normal(size=3) + np.random.RandomState(2).rand(),
        lambda x: functools.reduce(np.add, itertools.repeat(x, 3)) * copy.deepcopy(LAYER).norm,
        lambda x: x + sum(np.poly1d([1.0, 2.0]).deriv()) + np.vectorize(lambda n: n * SCALE)(np.arange(3)),
        lambda x: Affine(x).apply(x) + AFFINE._replace(shift=2.0).apply(x),
        np.errstate(divide="ignore")(lambda x: x / np.float64(0) + np.float64(1) / np.float64(0)),
        lambda x: np.multiply(x, 2, out=np.ndarray(3)),
    ],
)
def test_pure_library_calls_replay(function):
    assert_matches(gaia.jit(function, "interpreter", strict=True)(X), function(X))


def write_global(x):
    global SCALE
    SCALE = 3.0


def write_attribute(x):
    LAYER.offset = 2.0


def write_item(x):
    LAYER.options["powers"].append(1)


def write_in_loop_body(x):
    gaia.ops.fori_loop(0, 2, lambda i, y, seen=[]: seen.append(1) or y, x)


@pytest.mark.parametrize(
    ("function", "line_offset", "reason"),
    [
        (write_global, 2, "the global variable 'SCALE'"),
        (write_attribute, 1, "the attribute Layer.offset"),
        (write_item, 1, "writes to the list"),
        (write_in_loop_body, 1, "the body of a loop or branch writes"),
    ],
)
def test_strict_names_a_write_and_does_not_make_it(function, line_offset, reason):
    line = function.__code__.co_firstlineno + line_offset
    with pytest.raises(gaia.GaiaError, match=rf"test_capture.py:{line}: .*({reason})"):
        gaia.jit(function, "interpreter", strict=True)(X)
    assert (SCALE, LAYER.offset, LAYER.options) == (2.0, 1.0, {"powers": [1, 2]})
