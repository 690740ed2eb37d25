"""The `domain` dialect: the program of one workgroup (thread block), on tiles."""

from xdsl.ir import Dialect

from gaia.dialects.domain import control, fragments, host, matrix, memory, neural, tiles
from gaia.dialects.domain.host import CallOp, FuncOp, LaunchOp
from gaia.dialects.domain.layout import TileType
from gaia.dialects.operation import collect_op_classes

__all__ = ["CallOp", "Domain", "FuncOp", "LaunchOp", "TileType"]

Domain = Dialect("domain", collect_op_classes(host, tiles, memory, control, matrix, fragments, neural), [TileType])
