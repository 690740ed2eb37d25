import inspect
import runpy

import numpy as np
import pytest
from against_numpy import BF16, assert_matches, check_against_numpy
from numpy_calls import CALLS, INPUTS
from paths import ROOT

import gaia
from gaia.frontend import registry
from gaia.frontend.numpy.ufuncs import FORMULAS

DTYPES = [np.dtype(each) for each in ("?", "i1", "u2", "i4", "u8", "i8", "f2", BF16, "f4", "f8", "c8")]
UFUNCS = sorted({each for each in vars(np).values() if isinstance(each, np.ufunc)}, key=lambda each: each.__name__)
ELEMENTWISE = [each for each in UFUNCS if each.signature is None and each is not np.isnat]


def inputs_of(function):
    return [INPUTS[name] for name in inspect.signature(function).parameters]


@pytest.mark.parametrize("name", CALLS)
def test_call(name, device):
    check_against_numpy(device, CALLS[name], *inputs_of(CALLS[name]))


def test_calls_cover_the_table(monkeypatch):
    used = set()

    class Watched(dict):
        def get(self, function):
            used.add(function)
            return super().get(function)

    monkeypatch.setattr(registry, "REGISTRY", Watched(registry.REGISTRY))
    for function in CALLS.values():
        gaia.jit(function).lower(*inputs_of(function), target="opencl-cpu")
    assert sorted(map(registry.get_public_name, registry.REGISTRY.keys() - used)) == []


def test_elementwise_ufuncs_have_formulas():
    assert [each.__name__ for each in ELEMENTWISE if each not in FORMULAS] == []


def loops(ufunc):
    """Operands of each dtype that NumPy takes. The operators' own tests cover the special values."""
    for dtype in DTYPES:
        first, second = np.array([1 if ufunc is np.reciprocal else 0, 1, 2, 3, 7, 5]), np.array([2, 1, 3, 1, 2, 4])
        if dtype.kind in "fcV":
            first, second = first * 0.375 - 0.5, second * 0.75
        if dtype.kind == "c":
            first, second = first + 0.5j, second - 1j
        operands = [
            first.astype(dtype),
            np.arange(-2, 4, dtype=np.int32) if ufunc is np.ldexp else second.astype(dtype),
        ][: ufunc.nin]
        try:
            with np.errstate(all="ignore"):
                yield operands, ufunc(*operands)
        except TypeError:
            pass


@pytest.mark.parametrize("ufunc", ELEMENTWISE, ids=lambda each: each.__name__)
def test_ufunc_in_every_dtype(ufunc):
    operands, expected = zip(*loops(ufunc), strict=True)
    actual = gaia.jit(lambda lists: tuple(ufunc(*each) for each in lists), device="interpreter")(operands)
    assert_matches(actual, expected, roundings=4)


@pytest.mark.parametrize(
    "other", [True, 3, 2.5, 1j, np.float32(2), np.int64(3), np.float64(2.5), *DTYPES[:7], *DTYPES[8:]], ids=repr
)
def test_promotion(other):
    def combine(arrays, other):
        return [(x * other, other + x, x < other, np.where(x, x, other)) for x in arrays]

    other = np.ones(2, other) if isinstance(other, np.dtype) else other
    check_against_numpy("interpreter", combine, [np.array([0, 3], dtype) for dtype in DTYPES if dtype != BF16], other)


def test_python_numbers_beside_bf16_take_its_type():
    x = np.array([0, 3], BF16)
    results = gaia.jit(lambda x, a: (x * 2.5, a + x, x / 2, np.where(x, x, -np.inf)), device="interpreter")(x, 0.5)
    assert_matches(results, tuple(np.array(each, BF16) for each in ([0, 7.5], [0.5, 3.5], [0, 1.5], [-np.inf, 3])))


@pytest.mark.parametrize("bounds", [(0.0, 1.0), (-1.0, -0.0)])
def test_clip_keeps_sign_of_zero_between_scalar_bounds(device, bounds):
    check_against_numpy(device, lambda x: np.signbit(np.clip(x, *bounds)), np.array([-0.0, 0.0, 2, -2], np.float32))


def test_product_of_bf16_stays_bf16(device):
    x = INPUTS["x"].astype(BF16)
    assert_matches(gaia.jit(lambda x: x @ x.T, device=device)(x), (x @ x.T).astype(BF16), roundings=1)


@pytest.mark.skipif(not np.__version__.startswith("2.6."), reason="the page lists the names of NumPy 2.6")
def test_manual_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "document_numpy.py"))
    assert tool["PAGE"].read_text() == tool["render_page"](), "run: python tools/document_numpy.py"
