"""The implementation of `gaia-opt`: reads IR, runs passes on it, and prints IR or generated code."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException

from gaia.cli.outputs import check_output_path
from gaia.cli.plugins import PassLoaders, load_plugins
from gaia.dialects import make_context
from gaia.dialects.dynamic_dimensions import substitute_sizes
from gaia.dialects.errors import GaiaError
from gaia.dialects.parsing import parse_module, print_module, read_file, read_stream
from gaia.dialects.program import get_host_functions
from gaia.dialects.verification import verify_module
from gaia.files import write_atomically
from gaia.passes import PASSES
from gaia.passes.pipeline import PipelinePass, run_pass

SEPARATOR = "// -----"


def _find_pass(name: str, plugin_passes: PassLoaders) -> type[ModulePass]:
    """Look `name` up in Gaia's passes, then in the plugins', then in xDSL's."""
    if load_pass := PASSES.get(name) or plugin_passes.get(name):
        return load_pass()
    from xdsl.transforms import get_all_passes

    if load_pass := get_all_passes().get(name):
        return load_pass()
    raise GaiaError(f"unknown pass '{name}': choose from {', '.join(PASSES | plugin_passes)}, or xDSL's own")


def _parse_passes(text: str, plugin_passes: PassLoaders) -> list[ModulePass]:
    """Parse the value of `--passes`. `gaia-pipeline` is expanded, so that each of its passes is timed and verified."""
    try:
        passes = [_find_pass(spec.name, plugin_passes).from_spec(spec) for spec in parse_pipeline(text)]
    except (ArgSpecParseError, ValueError) as error:
        raise GaiaError(f"in --passes: {error}") from None
    expanded: list[ModulePass] = []
    for module_pass in passes:
        expanded += module_pass.passes if isinstance(module_pass, PipelinePass) else [module_pass]
    return expanded


def _split_input(text: str, split: bool) -> Iterator[str]:
    """Yield each chunk, padded with blank lines so that its locations are those in the whole file."""
    line_count = 0
    for chunk in text.split(SEPARATOR) if split else [text]:
        yield "\n" * line_count + chunk
        line_count += chunk.count("\n")


def _format_module(module: ModuleOp, options: argparse.Namespace) -> str:
    return print_module(module, locations=options.print_debuginfo, generic=options.print_op_generic)


def _check_lowered(module: ModuleOp) -> None:
    """Reject a module with ops that are not lowered, since the printed source would silently lack their kernels."""
    for op in (inner for function in get_host_functions(module) for inner in function.walk()):
        if op.dialect_name() in ("tensorop", "opnode", "domain"):
            raise GaiaError(f"{op.name} is not lowered yet: add -p 'gaia-pipeline{{target=...}}'", op.location)
        if any(isinstance(type_, TensorType) for type_ in op.result_types) and not op.regions:
            raise GaiaError(f"no pass lowers {op.name} on tensors", op.location)


def _snapshot_module(module: ModuleOp) -> list[object]:
    """Return all that a pass can change. Most passes change nothing, and verifying takes ten times as long as this."""
    parts: list[object] = []
    for op in module.body.walk():
        parts += (op, op.parent, *op.operands, *op.result_types, *op.properties.items(), *op.attributes.items())
        parts += (block.arg_types for region in op.regions for block in region.blocks)
    return parts


def _transform_module(
    module: ModuleOp, context: Context, passes: Sequence[ModulePass], options: argparse.Namespace
) -> str:
    verified = _snapshot_module(module)
    for pass_number, module_pass in enumerate(passes, 1):
        start = time.perf_counter()
        run_pass(module_pass, context, module)
        if options.time_passes:
            print(f"{module_pass.name}: {1e3 * (time.perf_counter() - start):.1f} ms", file=sys.stderr)
        if options.print_between_passes and pass_number < len(passes):
            print(f"// IR after {module_pass.name}:\n{_format_module(module, options)}{SEPARATOR}")
        if not options.disable_verify and (snapshot := _snapshot_module(module)) != verified:
            verify_module(module)
            verified = snapshot
    if options.target == "mlir":
        return _format_module(module, options)
    if options.target == "kernel-json":
        from gaia.dialects.kernel.flat import flatten_module
        from gaia.dialects.kernel.flat_json import to_json

        flat = flatten_module(module)
        if not flat.kernels:
            _check_lowered(module)
        return to_json(flat)
    from gaia.printers import print_source

    run_pass(PASSES["outline"]()(), context, module)
    _check_lowered(module)
    return print_source(module, options.target)


def _read_input(options: argparse.Namespace, name: str) -> str:
    if name.lower().endswith(".onnx"):
        from gaia.onnx import Model

        return print_module(Model(name).module(dict(options.size)), locations=True)
    return read_stream(sys.stdin.buffer, name) if options.file == "-" else read_file(name)


def transform_file(options: argparse.Namespace) -> int:
    check_output_path(options.output_file, options.file)
    passes = _parse_passes(options.passes, load_plugins())
    context = make_context(with_plugins=True)
    context.allow_unregistered = options.allow_unregistered_dialect
    name = "<stdin>" if options.file == "-" else options.file
    outputs = []
    sizes = dict(options.size)
    for chunk in _split_input(_read_input(options, name), options.split_input_file):
        try:
            module = parse_module(substitute_sizes(chunk, sizes), name, context, verify=not options.disable_verify)
            outputs.append(_transform_module(module, context, passes, options))
        except DiagnosticException as error:
            if not (options.verify_diagnostics or options.parsing_diagnostics):
                raise
            outputs.append(f"{error}\n")
    output = f"{SEPARATOR}\n".join(outputs)
    if options.output_file is None:
        sys.stdout.write(output)
    else:
        with write_atomically(options.output_file) as stream:
            stream.write(output.encode())
    return 0
