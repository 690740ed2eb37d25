"""`gaia explain`: prints the report on a program's kernels, and optionally writes it as HTML."""

import argparse
from pathlib import Path

from gaia.cli.arrays import bind_inputs, load_inputs, read_argument_names
from gaia.cli.outputs import check_output_path
from gaia.cli.plugins import load_plugins
from gaia.compiler import ProgramSource, lower
from gaia.dialects.errors import GaiaError
from gaia.files import write_atomically
from gaia.sources import is_onnx


def explain_file(options: argparse.Namespace) -> int:
    check_output_path(options.html, options.file, options.inputs)
    load_plugins()
    source: ProgramSource = Path(options.file)
    if options.inputs and (options.device is None or is_onnx(source)):
        raise GaiaError("inputs are for timing a file of IR, on a device named with -d")
    if is_onnx(source):
        from gaia.onnx import Model

        source = Model(options.file).module(dict(options.size))
    lowered = lower(source, options.target, device=options.device, deterministic=options.deterministic)
    inputs = None
    if options.inputs:
        names = read_argument_names(Path(options.file))
        inputs = bind_inputs(load_inputs(options.inputs), lowered.interface.arguments, names)
    report = lowered.report(options.device, inputs)
    print(report)
    if options.html is not None:
        with write_atomically(options.html) as stream:
            stream.write(report.html().encode(errors="replace"))
    return 0
