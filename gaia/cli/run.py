"""`gaia run`: compiles IR or an ONNX model, runs it on array files, and shows, saves or checks the results."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gaia.cli.arrays import bind_inputs, load_inputs, read_argument_names, write_outputs
from gaia.cli.outputs import check_output_path
from gaia.cli.plugins import load_plugins
from gaia.compiler import Executable
from gaia.dialects.elements import Array
from gaia.dialects.errors import GaiaError
from gaia.dynamic_shapes.ir_program import DynamicIrProgram
from gaia.runtime.comparison import count_mismatches
from gaia.runtime.plan import ValueSpec
from gaia.runtime.random_inputs import make_random_inputs
from gaia.sources import compile, is_onnx


def _compute_outputs(program: Any, inputs: Sequence[Any], overrides: Mapping[str, Any]) -> dict[str, Array]:
    """Return the results, then the new contents of updated arguments, by name. `inputs` are not modified."""
    updated_indices = program.interface.updated_indices if isinstance(program, Executable) else ()
    updated_indices = (
        program.infer_interface(*inputs).updated_indices if isinstance(program, DynamicIrProgram) else updated_indices
    )
    arguments = [np.array(value) if index in updated_indices else value for index, value in enumerate(inputs)]
    try:
        returned = program(*arguments, **overrides)
    except (IndexError, ValueError) as error:
        raise GaiaError(str(error)) from None
    results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    outputs = {f"result{index}": result for index, result in enumerate(results)}
    return outputs | {f"argument{index}": arguments[index] for index in updated_indices}


def _check_outputs(outputs: dict[str, Array], expected: dict[str, Array]) -> None:
    for name, actual in outputs.items():
        if mismatch_count := count_mismatches(actual, expected[name]):
            raise GaiaError(f"{name} differs from the interpreter's in {mismatch_count} of {actual.size} elements")
    print("check: the results match the interpreter's")


def run_file(options: argparse.Namespace) -> int:
    check_output_path(options.output, options.file, options.inputs)
    load_plugins()
    path = Path(options.file)
    program = compile(
        path, options.device, target=options.target, deterministic=options.deterministic, tune=options.tune
    )
    sizes = dict(options.size)
    specs = program.interface.arguments if isinstance(program, Executable) else program.get_input_specs(sizes)
    if specs and not options.inputs:
        print("gaia: no inputs were given, so seeded random ones are used", file=sys.stderr)
    named_inputs = load_inputs(options.inputs)
    overrides: dict[str, Any] = {}
    if is_onnx(path):
        names = [model_input.name for model_input in program.inputs]
        overrides = {
            name: value for name, value in named_inputs if name is not None and name in program.optional_inputs
        }
        named_inputs = [(name, value) for name, value in named_inputs if name not in overrides]
    else:
        names = read_argument_names(path)
    inputs = bind_inputs(named_inputs, specs, names) if options.inputs else make_random_inputs(specs)
    # The interpreter runs first: it reports an out-of-bounds access, on which a device may crash.
    expected = _compute_outputs(compile(path, "interpreter"), inputs, overrides) if options.check else None
    outputs = _compute_outputs(program, inputs, overrides)
    if options.output is None:
        for name, array in outputs.items():
            print(f"{name}: {ValueSpec(array.shape, array.dtype)}\n{np.array2string(array, threshold=100)}")
    if expected is not None:
        _check_outputs(outputs, expected)
    if options.output is not None:
        write_outputs(options.output, outputs)
    return 0
