"""Runs a few lines of IR on arrays, and compares results."""

import numpy as np
from xdsl.dialects.builtin import FunctionType
from xdsl.parser import Parser

import gaia
from gaia import interpreter
from gaia.dialects import make_context
from gaia.dialects.elements import BF16, C64, C128, ELEMENT_TYPES, F16, F32, F64, get_compute_dtype, kind, tensor_type
from gaia.dialects.parsing import parse_module, print_module
from gaia.dialects.program import get_host_function
from gaia.dialects.verification import verify_module
from gaia.passes import ExpandClassesPass, TensorOpToOpNodePass

DTYPES = list(ELEMENT_TYPES)
FLOATS = [F16, BF16, F32, F64]
TOLERANCES = {F16: 1e-3, BF16: 8e-3, F32: 2e-6, C64: 2e-6, F64: 1e-14, C128: 1e-14}


def get_array_type(array):
    return tensor_type(array.shape, array.dtype)


def format_argument_name(number):
    return f"%{'abcdefgh'[number % 8]}{number // 8 or ''}"


def build_module(lines, *arrays):
    """Build a module from `lines`. The arguments are %a, %b, ..., and unused values are returned."""
    parameters = ", ".join(
        f"{format_argument_name(number)}: {get_array_type(array)}" for number, array in enumerate(arrays)
    )
    module = Parser(make_context(), f"func.func @main({parameters}) {{\n{lines}\nfunc.return\n}}").parse_module()
    function = get_host_function(module)
    *ops, end = function.body.block.ops
    end.set_operands([result for op in ops for result in op.results if result.first_use is None])
    function.function_type = FunctionType.from_lists(function.body.block.arg_types, end.operand_types)
    verify_module(module)
    return module


def lower_to_nodes(module, deterministic=False):
    """Lower `module` to fused nodes, with a print-parse round trip."""
    module = module.clone()
    for lowering in (TensorOpToOpNodePass, ExpandClassesPass):
        lowering(deterministic).apply(make_context(), module)
    verify_module(module)
    return parse_module(print_module(module))


def run_module(device, module, *arrays):
    if device == "interpreter":
        return interpreter.run(module, *arrays)
    results = gaia.compile(module, device=device)(*arrays)
    return list(results) if isinstance(results, tuple | list) else [results]


def check_ops(device, lines, arrays, *expected, exact=False):
    """On the interpreter, both the ops and their lowering must give `expected`."""
    arrays = [np.asarray(array) for array in arrays]
    module = build_module(lines, *arrays)
    for each in (module, lower_to_nodes(module)) if device == "interpreter" else (module,):
        for result, wanted in zip(run_module(device, each, *arrays), expected, strict=True):
            assert_matches(result, np.asarray(wanted), exact)


def assert_matches(result, expected, exact=False):
    """The tolerance for floats is a few epsilons of the largest element, which allows for reordered sums."""
    result = np.asarray(result)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    found, wanted = to_compute_dtype(result), to_compute_dtype(expected)
    if exact or expected.dtype not in TOLERANCES:
        np.testing.assert_array_equal(found, wanted)
        if kind(expected.dtype) == "f":
            np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))
        return
    scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=TOLERANCES[expected.dtype] * scale)


def to_compute_dtype(array):
    return array.astype(get_compute_dtype(array.dtype))


def make_random_operand(shape, dtype=F32, seed=0):
    generator, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if kind(dtype) in "biu":
        return generator.integers(-9 if kind(dtype) == "i" else 0, 2 if kind(dtype) == "b" else 10, shape).astype(dtype)
    real, imaginary = generator.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if kind(dtype) == "c" else real).astype(dtype)
