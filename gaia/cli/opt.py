"""`gaia-opt`'s options, which are xdsl-opt's."""

import argparse
import os
import sys
from collections.abc import Sequence

import gaia
from gaia.cli.error_handling import run_command
from gaia.cli.options import add_size_option


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gaia-opt",
        description="Run passes on Gaia's IR, and print the IR or the generated code.",
        epilog="example: gaia-opt FILE -p 'gaia-pipeline{target=sm_90a}' -t cuda",
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="IR at any tier, or a .onnx model (default: standard input)")
    add(
        "-p",
        "--passes",
        default="",
        help="comma-separated passes, such as 'gaia-pipeline{target=sm_90a}'",
    )
    add(
        "-t",
        "--target",
        default="mlir",
        choices=("mlir", "cuda", "opencl", "kernel-json"),
        help="what to print (default: mlir)",
    )
    add("-o", "--output-file", metavar="FILE", help="write there instead of to standard output")
    add_size_option(parser)
    for flag, help_text in (
        ("--split-input-file", "treat each chunk between `// -----` lines as a file of its own"),
        ("--verify-diagnostics", "print errors as output, and exit with 0"),
        ("--parsing-diagnostics", "the same as --verify-diagnostics"),
        ("--print-between-passes", "print the IR after each pass"),
        ("--print-op-generic", "print MLIR's generic form"),
        ("--print-debuginfo", "print source locations"),
        ("--time-passes", "print each pass's time to standard error"),
        ("--disable-verify", "do not verify the input or what each pass leaves"),
        ("--allow-unregistered-dialect", "accept unknown ops in generic form"),
        ("--traceback", "show Python's traceback on an error"),
    ):
        add(flag, action="store_true", help=help_text)
    add("-v", "--version", action="version", version=f"gaia-opt {gaia.__version__}")
    return parser


def _handle_transform(options: argparse.Namespace) -> int:
    if "numpy" not in sys.modules:
        # Passes multiply no matrices, and starting a thread for each core slows the import of NumPy.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from gaia.cli.transform import transform_file

    return transform_file(options)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    return run_command("gaia-opt", lambda: _handle_transform(options), show_traceback=options.traceback)
