"""`gaia.compile`, which dispatches on its source: an ONNX model, static IR, or IR with dynamic dimensions."""

import os
import sys
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from gaia import compiler
from gaia.dialects.dynamic_dimensions import find_dynamic_dimensions
from gaia.dialects.parsing import parse_module
from gaia.dynamic_shapes.ir_program import DynamicIrProgram


def is_onnx(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)[-5:].lower() == ".onnx"
    return isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def compile(source: Any, device: str | None = None, **options: Any) -> Any:
    """Return a callable for IR at any tier (text, a path or a module), or for an ONNX model (a path or a `ModelProto`).

    Without a `device`, each call runs where its arguments are. `gaia.compiler.compile` lists the `options`.
    """
    if is_onnx(source):
        from gaia.onnx import Model

        return Model(source, device, **options)
    if isinstance(source, ModuleOp):
        return compiler.compile(source, device, **options)
    text, name = compiler.read_source_text(source)
    if find_dynamic_dimensions(text):
        return DynamicIrProgram(text, name, device, **options)
    return compiler.compile(parse_module(text, name), device, **options)
