"""The `gaia` command. Each subcommand imports its modules lazily, so that `--help` is fast."""

import argparse
import warnings
from collections.abc import Sequence

import gaia
from gaia.cli.error_handling import run_command
from gaia.cli.options import add_size_option


def _handle_run(options: argparse.Namespace) -> int:
    from gaia.cli.run import run_file

    return run_file(options)


def _handle_explain(options: argparse.Namespace) -> int:
    from gaia.cli.explain import explain_file

    return explain_file(options)


def _handle_generate(options: argparse.Namespace) -> int:
    from gaia.cli.generate import generate_text

    return generate_text(options)


def _handle_devices(_: argparse.Namespace) -> int:
    from gaia.runtime.device import KernelDevice
    from gaia.runtime.discovery import choose_device, iter_backends

    for kind, devices in iter_backends():
        if isinstance(devices, str):
            print(f"{kind}: none ({devices})")
            continue
        for device in devices:
            target = f", target {device.target}" if isinstance(device, KernelDevice) else ""
            print(f"{device.name}\n    {device.description}{target}")
    with warnings.catch_warnings(action="ignore"):
        print(f"default: {choose_device(None).name}")
    return 0


def _handle_cache(options: argparse.Namespace) -> int:
    from gaia.runtime import cache

    if options.action == "clear":
        cache.prune_entries(0, 0)
    sizes = [status.st_size for _, status in cache.list_entries()]
    limits = f"{cache.MAX_ENTRIES} entries, {cache.MAX_BYTES >> 20} MiB"
    print(f"{cache.get_cache_directory()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB (limits: {limits})")
    return 0


def _add_program_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="IR at any tier, or a .onnx model")
    parser.add_argument("--deterministic", action="store_true", help="add scattered floats in a fixed order")
    add_size_option(parser)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    _add_program_options(parser)
    parser.add_argument("inputs", nargs="*", help=".npy or .npz files, and numbers for scalars (default: random)")
    parser.add_argument("-o", "--output", metavar="OUT.npz", help="save the results instead of showing them")
    parser.add_argument("--check", action="store_true", help="compare with the interpreter, and fail if they differ")
    parser.add_argument("-d", "--device", help="cuda, cuda:N, opencl, opencl:<part of a name> or interpreter")
    parser.add_argument("--target", help="schedule for this target instead of the device's own")
    parser.add_argument("--tune", action="store_true", help="time other matmul tilings, and cache the fastest")
    parser.set_defaults(command=_handle_run)


def _add_explain_options(parser: argparse.ArgumentParser) -> None:
    _add_program_options(parser)
    parser.add_argument("inputs", nargs="*", help="to time on, as for `gaia run` (default: random inputs)")
    parser.add_argument("-d", "--device", help="also time each kernel on cuda, cuda:N, opencl or opencl:<name>")
    parser.add_argument("--target", help="such as sm_90a, which needs no GPU (default: the device's own)")
    parser.add_argument("--html", metavar="OUT.html", help="also write a page with graphs, and each tier's IR")
    parser.set_defaults(command=_handle_explain)


def _add_generate_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, or a Hugging Face directory or name")
    parser.add_argument("-p", "--prompt", required=True, help="the user's message; - reads standard input")
    prompt_format = parser.add_mutually_exclusive_group()
    prompt_format.add_argument("--system", help="a system message")
    prompt_format.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("-n", "--max-tokens", type=int, default=512, metavar="N", help="(default: 512)")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before TEXT; may be repeated")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, greedy decoding)")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="sample from the K most probable tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling threshold")
    parser.add_argument("--seed", type=int, help="sample the same text on every run")
    parser.add_argument("--quantize", metavar="SCHEME", help="round float weights: q8_0, q5_1, q5_0, q4_1 or q4_0")
    parser.add_argument("--context", type=int, metavar="N", help="tokens of prompt and answer (default: up to 4096)")
    parser.add_argument("--dtype", help="of the KV cache and activations: float32, float16 or bfloat16")
    parser.add_argument("-d", "--device", help="cuda, cuda:N, opencl or opencl:<part of a name>")
    parser.set_defaults(command=_handle_generate)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gaia", description="Compile and run tensor programs.")
    parser.add_argument("-v", "--version", action="version", version=f"gaia {gaia.__version__}")
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--traceback", action="store_true", help="show Python's traceback on an error")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    _add_run_options(commands.add_parser("run", parents=[common], help="compile IR or an ONNX model, and run it"))
    _add_explain_options(
        commands.add_parser("explain", parents=[common], help="report each kernel's contents and cost")
    )
    _add_generate_options(commands.add_parser("generate", parents=[common], help="generate text with a language model"))

    devices = commands.add_parser("devices", parents=[common], help="list the devices present")
    devices.set_defaults(command=_handle_devices)

    cache = commands.add_parser("cache", parents=[common], help="show or clear the disk cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.set_defaults(command=_handle_cache)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    options, unparsed = parser.parse_known_args(arguments)
    # argparse takes only consecutive positionals, and reads a number such as -1e3 as an option.
    has_unknown_option = any(token.startswith("-") and token[1:2] not in "0123456789." for token in unparsed)
    if unparsed and (has_unknown_option or not hasattr(options, "inputs")):
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if unparsed:
        options.inputs += unparsed
    return run_command("gaia", lambda: options.command(options), show_traceback=options.traceback)
