"""Seeded Python programs, each run with and without `gaia.jit`, with its state mutated between calls.

    python tests/unit/support/python_programs.py START STOP [--device D]

prints each failing program, reduced to the fragments that it needs to fail.
"""

import argparse
import contextlib
import functools
import io
import itertools
import linecache
import os
import random
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from deferral import defer_all_operations
from python_sources import PRELUDE, generate_program, list_reductions, list_single_fragment_programs
from state_snapshots import find_difference, take_snapshot

import gaia

MODULE_NAME = "generated_program"
FILE_NUMBERS = itertools.count()


def apply_identity(function):
    return function


def make_decorator(program, device):
    return functools.partial(gaia.jit, device=device, **({"strict": True} if program.must_replay else {}))


@contextlib.contextmanager
def load_module(program, decorator):
    """Execute the source of `program` in a new module, with a temporary directory and seeded global generators."""
    module = types.ModuleType(MODULE_NAME)
    filename = f"<{MODULE_NAME}-{next(FILE_NUMBERS)}>"
    source = program.render_source()
    if program.has_source:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    np.random.seed(0)
    random.seed(0)
    sys.modules[MODULE_NAME] = module
    try:
        with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ), np.errstate():
            vars(module).update(jit=decorator, directory=Path(directory))
            exec(PRELUDE, vars(module))
            predefined_names = {*vars(module), "__warningregistry__"}
            exec(compile(source, filename, "exec"), vars(module))
            yield module, predefined_names
    finally:
        del sys.modules[MODULE_NAME]
        linecache.cache.pop(filename, None)


def observe_call(module, predefined_names, call):
    """Execute `call`. Return snapshots of all that it can affect, and its number of fallback warnings."""
    namespace = vars(module)
    exec(call.preparation, namespace)
    result = None
    exception = None
    with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = eval(call.expression, namespace)
        except (Exception, getattr(gaia, "FallbackWarning", Exception)) as error:
            exception = error
    observation = {
        "exception": exception,
        "result": result,
        "output": output.getvalue(),
        "warnings": [str(warning.message) for warning in caught if warning.category is UserWarning],
        "globals": {name: namespace[name] for name in sorted(namespace.keys() - predefined_names)},
        "files": {path.name: path.read_bytes() for path in sorted(module.directory.iterdir())},
        "environment": {name: value for name, value in os.environ.items() if name.startswith("PROGRAM_")},
        "random_state": (hash(random.getstate()[1]), np.random.get_state()[1][:2], np.random.get_state()[2:]),
        "error_state": np.geterr(),
    }
    fallback_count = sum(warning.category.__name__ == "FallbackWarning" for warning in caught)
    snapshots = {name: take_snapshot(value, MODULE_NAME) for name, value in observation.items()}
    return snapshots, fallback_count, repr(exception)


def run_program(program, decorator):
    with load_module(program, decorator) as (module, predefined_names):
        return [observe_call(module, predefined_names, call) for call in program.list_calls()]


def find_mismatch(program, decorator):
    """Describe the first difference that `decorator` makes to `program`; None if there is none."""
    expected_calls = run_program(program, apply_identity)
    mismatch = compare_runs(program, expected_calls, run_program(program, decorator))
    if mismatch is None and not program.must_replay:
        with defer_all_operations():
            mismatch = compare_runs(program, expected_calls, run_program(program, decorator))
        return mismatch and f"with all operations deferred, {mismatch}"
    return mismatch


def compare_runs(program, expected_calls, actual_calls):
    for index, (expected_call, actual_call) in enumerate(zip(expected_calls, actual_calls, strict=True)):
        actual, _, exception = actual_call
        if difference := find_difference(expected_call[0], actual):
            return f"call {index}: {difference}" + (f" (raised {exception})" if actual["exception"] else "")
    fallback_count = sum(count for _, count, _ in actual_calls)
    function_count = program.render_source().count("@jit")
    if fallback_count > function_count:
        return f"{fallback_count} fallback warnings for {function_count} jitted functions"
    return None


def reduce_program(program, decorator):
    while True:
        smaller = next((other for other in list_reductions(program) if find_mismatch(other, decorator)), None)
        if smaller is None:
            return program
        program = smaller


def describe_failure(program, decorator):
    """Return the listing and the mismatch of the reduced `program`; None if it passes."""
    mismatch = find_mismatch(program, decorator)
    if mismatch is None:
        return None
    reduced = reduce_program(program, decorator)
    return f"{reduced.render_listing()}\n# MISMATCH {find_mismatch(reduced, decorator) or mismatch}\n"


def check_program(seed, device):
    program = generate_program(seed)
    failure = describe_failure(program, make_decorator(program, device))
    assert failure is None, failure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--device", default="interpreter")
    parser.add_argument("--fragments", action="store_true", help="run fragments START to STOP, each alone")
    parser.add_argument("--identity", action="store_true", help="test the harness: use the identity as the decorator")
    parser.add_argument("--no-strict", action="store_true", help="do not require any program to replay")
    options = parser.parse_args()
    if options.fragments:
        programs = list_single_fragment_programs()[options.start : options.stop]
    else:
        programs = [generate_program(seed) for seed in range(options.start, options.stop)]
    failure_count = 0
    for program in programs:
        decorator = make_decorator(program, options.device)
        if options.no_strict:
            decorator = functools.partial(gaia.jit, device=options.device)
        if failure := describe_failure(program, apply_identity if options.identity else decorator):
            failure_count += 1
            print(failure, flush=True)
    print(f"{failure_count} of {len(programs)} programs failed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
