"""The options that several commands share."""

import argparse


def _parse_named_size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, not '{text}'")
    return name, int(size)


def add_size_option(parser: argparse.ArgumentParser) -> None:
    help_text = "a size of an ONNX model, or a ? such as x.0, where no input gives it (default: 1); may be repeated"
    parser.add_argument("--size", type=_parse_named_size, action="append", default=[], metavar="NAME=N", help=help_text)
