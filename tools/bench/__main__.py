"""Checks and times the benchmark rows: `python tools/bench [ROW or FAMILY ...] [--peers ...] [--seed N]`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))
os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC would otherwise remember first calls from earlier runs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("OPENBLAS_CORETYPE", None)  # NumPy must have its best kernels.

import rows

PEERS = ("eager", "compile", "autotune", "jax", "library", "numpy")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="rows, or families such as maps, barriers and tensor; by default all")
    parser.add_argument("--device", default="cuda", help="cuda or opencl; a CPU runs smaller sizes, in f32")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[], help="the first three are PyTorch's")
    parser.add_argument("--beside", metavar="DEVICE", help="on a CPU, a second driver to check and time in turn")
    parser.add_argument("--seed", type=int, help="also run each row at sizes and dtypes drawn from this seed")
    parser.add_argument("--draws", type=int, default=3, help="how many, for each row")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile side by side; one times at once")
    parser.add_argument("--latency", action="store_true", help="time small calls and first calls instead")
    parser.add_argument("--examples", action="store_true", help="time examples/ beside NumPy or CuPy instead")
    parser.add_argument("--compile-time", action="store_true", help="time the compilation of long programs instead")
    parser.add_argument("--sweep", choices=("products", "convolutions", "attentions"), help="time many shapes instead")
    arguments = parser.parse_args()
    known = {name for row in rows.load_all_rows().values() for name in (row.name, row.family)}
    if unknown := set(arguments.names) - known:
        parser.error(f"unknown {', '.join(unknown)}: choose from {', '.join(sorted(known))}")
    if arguments.beside and arguments.device.startswith("cuda"):
        parser.error("--beside compares two drivers of a CPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = arguments.names
    chosen = [row for row in rows.load_all_rows().values() if not names or row.name in names or row.family in names]
    with tempfile.TemporaryDirectory() as os.environ["GAIA_CACHE_DIR"]:
        if arguments.examples:
            import scientific

            return scientific.report_examples(arguments.device)
        if arguments.compile_time:
            import compile_time

            return compile_time.report_compile_times(arguments.device)
        if arguments.sweep:
            import sweeps

            return sweeps.report_sweep(arguments.sweep, arguments.seed or 0)
        if arguments.latency:
            import latency

            return latency.report_latency(chosen, arguments.device)
        import table

        keys = table.list_case_keys(chosen, arguments.seed, arguments.draws)
        return table.report_rows(keys, arguments.device, arguments.peers, arguments.jobs, arguments.beside)


if __name__ == "__main__":
    sys.exit(main())
