"""Checks realistic programs that mix NumPy, SciPy and plain Python against their undecorated versions.

python tests/unit/support/mixed_programs.py [NAME ...] [--device D] [--large]
"""

import argparse
import contextlib
import io
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import mixed_analyses
import mixed_solvers
import numpy as np
from counting import count_compilations
from state_snapshots import find_difference, take_snapshot

import gaia

TOLERANCE = 1e-8
"""Relative to an array's largest element. The programs use float64, and iterate on sums that may be reordered."""


@dataclass(frozen=True)
class MixedProgram:
    function: Callable
    make_inputs: Callable
    """Takes `large`, and returns new arguments with the same contents each time."""


PROGRAMS = {
    name: MixedProgram(function, vars(module)[f"make_{name}_inputs"])
    for module in (mixed_solvers, mixed_analyses)
    for name, function in vars(module).items()
    if f"make_{name}_inputs" in vars(module)
}


def observe_call(function, arguments, module_name):
    """Return a snapshot of the call's result and effects, and the floating-point values that the snapshot omits."""
    np.random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments)
    observation = {
        "result": result,
        "arguments": arguments,
        "output": output.getvalue(),
        "warnings": [str(warning.message) for warning in caught if warning.category is UserWarning],
        "next_random_integer": np.random.randint(2**30),
    }
    inexact_values = []
    return take_snapshot(observation, module_name, inexact_values), inexact_values


def compare_calls(program, candidate, expected_arguments, actual_arguments):
    module_name = program.function.__module__
    expected, expected_values = observe_call(program.function, expected_arguments, module_name)
    actual, actual_values = observe_call(candidate, actual_arguments, module_name)
    difference = find_difference(expected, actual)
    assert difference is None, difference
    for actual_value, expected_value in zip(actual_values, expected_values, strict=True):
        scale = np.abs(expected_value[np.isfinite(expected_value)]).max(initial=0)
        np.testing.assert_allclose(actual_value, expected_value, rtol=0, atol=TOLERANCE * scale)


def check_program(name, device, large=False):
    """Compare three calls: the first, one on equal inputs that must compile nothing, and one on the state it left."""
    program = PROGRAMS[name]
    jitted = gaia.jit(program.function, device=device)
    compare_calls(program, jitted, program.make_inputs(large), program.make_inputs(large))
    expected_arguments = program.make_inputs(large)
    actual_arguments = program.make_inputs(large)
    with count_compilations() as builds:
        compare_calls(program, jitted, expected_arguments, actual_arguments)
    assert not builds, f"the second call of {name} compiled {len(builds)} programs"
    compare_calls(program, jitted, expected_arguments, actual_arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--device", default="interpreter")
    parser.add_argument("--large", action="store_true")
    options = parser.parse_args()
    failure_count = 0
    for name in options.names:
        try:
            check_program(name, options.device, options.large)
        except Exception as error:
            failure_count += 1
            print(f"{name}: {type(error).__name__}: {error}", flush=True)
    print(f"{failure_count} of {len(options.names)} programs failed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
