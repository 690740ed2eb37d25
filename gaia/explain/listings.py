"""Listings of IR and generated code, in which each line has the source line that it came from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from io import StringIO

from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Operation
from xdsl.printer import Printer

from gaia.explain.provenance import SourceLine
from gaia.printers import print_source
from gaia.printers.c import sanitize_filename

type ListingLine = tuple[str, SourceLine | None]


class _TracingPrinter(Printer):
    def __init__(self) -> None:
        self.text = StringIO()
        super().__init__(stream=self.text)
        self.source_lines: dict[int, SourceLine] = {}
        """By the offset in `text` at which an op starts."""

    def print_op(self, op: Operation) -> None:
        if isinstance(op.location, FileLineColLoc):
            self.source_lines[self.text.tell()] = op.location.filename.data, op.location.line.data
        super().print_op(op)


def iter_ir_lines(module: ModuleOp) -> Iterator[ListingLine]:
    printer = _TracingPrinter()
    position = 0
    printer.print_op(module)
    for text in printer.text.getvalue().split("\n"):
        yield text, printer.source_lines.get(position + len(text) - len(text.lstrip()))
        position += len(text) + 1


def iter_code_lines(outlined: ModuleOp, language: str, filenames: Iterable[str]) -> Iterator[ListingLine]:
    original_names = {sanitize_filename(filename): filename for filename in filenames}
    source_line = None
    for text in print_source(outlined, language, locations=True).splitlines():
        if directive := re.fullmatch(r'#line (\d+) "(.*)"', text):
            source_line = original_names.get(directive[2], directive[2]), int(directive[1])
        else:
            yield text, source_line if text else None
