"""Seeded random programs: simplifying changes no bit, and proven bounds hold."""

import numpy as np
import pytest
from single_ops import assert_matches, build_module, get_array_type, lower_to_nodes, make_random_operand

from gaia import interpreter
from gaia.dialects import make_context
from gaia.dialects.elements import I8, I64, U8
from gaia.dialects.program import get_host_function
from gaia.dialects.verification import verify_module
from gaia.passes import CanonicalizePass, CSEPass, DCEPass
from gaia.passes.analysis.value_ranges import ValueRangeAnalysis


def random_view(generator, name, array):
    """The text of an op on `name`, and its result by NumPy."""
    match generator.integers(5):
        case 0:
            order = generator.permutation(array.ndim).tolist()
            return f"transpose {name} permutation = {order}", array.transpose(order)
        case 1:
            result = array.reshape(generator.permutation(array.shape))
            return f"reshape {name} : {get_array_type(result)}", result
        case 2:
            result = np.broadcast_to(array, [2 if size == 1 else size for size in array.shape])
            return f"broadcast {name} : {get_array_type(result)}", result
    steps = generator.choice([1, 1, -1, 2, -2], array.ndim).tolist()
    starts = [int(generator.choice([0, 1] if step > 0 else [-1, 99, -2])) for step in steps]
    stops = [int(generator.choice([99, 99, -1] if step > 0 else [-99, -99, 0])) for step in steps]
    where, bounds = tuple(map(slice, starts, stops, steps)), f"{starts = } {stops = } {steps = }"
    return f"slice {name} {bounds}", array[where]


@pytest.mark.parametrize("seed", range(60))
def test_chains_of_views(seed):
    generator, lines = np.random.default_rng(seed), []
    expected = source = make_random_operand((17, 1, 20))
    for step in range(5):
        text, expected = random_view(generator, f"%v{step - 1}" if step else "%a", expected)
        lines.append(f"%v{step} = tensorop.{text}")
    module = build_module("\n".join(lines), source)
    for simplification in (CanonicalizePass, CSEPass, DCEPass):
        simplification().apply(make_context(), module)
    verify_module(module)
    for each in (module, lower_to_nodes(module)):
        assert_matches(interpreter.run(each, source)[0], expected, exact=True)


@pytest.mark.parametrize("seed", range(60))
def test_intervals_hold(seed):
    generator, element = np.random.default_rng(seed), ["i8", "ui8", "i64"][seed % 3]
    source = np.arange(-128, 128).astype([I8, U8, I64][seed % 3]) * (1 if element != "i64" else 2**55 + 1)
    names, lines = ["%a"], []
    for step in range(12):
        x, y = generator.choice(names[-4:], 2)
        binary = generator.choice(["add", "sub", "mul", "max", "min", "mod", "floordiv", "and", "shr"])
        constant = generator.integers(0 if element == "ui8" else -3, 9)
        forms = [
            f"constant full {constant} : {get_array_type(source)}",
            f"unary neg {x}",
            f"unary abs {x}",
            f"scan max {x} axis = 0",
        ]
        lines.append(f"%v{step} = tensorop.{generator.choice([forms[0], *forms, *[f'binary {binary} {x}, {y}'] * 6])}")
        lines.append(f"%w{step} = tensorop.unary cast %v{step} : tensor<256xi16>")
        names.append(f"%v{step}")
    module = build_module("\n".join(lines), source)
    intervals, values = ValueRangeAnalysis(module), get_host_function(module).body.block.last_op.operands
    for value, result in zip(values, interpreter.run(module, source), strict=True):
        assert intervals[value].low <= result.min() <= result.max() <= intervals[value].high
