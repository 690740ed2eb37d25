"""Subgroups in OpenCL C, through Intel's extensions, which are the only ones that let a kernel fix their size."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import gpu
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from gaia.dialects.elements import dtype_of
from gaia.dialects.kernel import matrix, values
from gaia.dialects.target import TARGET_ATTRIBUTE, get_target
from gaia.printers.c import Lanes
from gaia.printers.opencl.printer import LINEAR_THREAD_ID, OpenCLPrinter

SUBGROUP_EXTENSIONS = ("cl_intel_subgroups", "cl_intel_required_subgroup_size")

_LANE_ID = "get_sub_group_local_id()"
_COMBINER_TEMPLATES = {
    "sum": "{0} + {1}",
    "max": "max({0}, {1})",
    "min": "min({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}


def get_subgroup_size(kernel: gpu.FuncOp) -> int:
    """Return the subgroup size of the kernel's OpenCL target, or 1 if the kernel has no subgroup op."""
    module = kernel.get_toplevel_object()
    name = module.attributes.get(TARGET_ATTRIBUTE) if isinstance(module, Operation) else None
    target = get_target(name.data) if isinstance(name, StringAttr) else None
    if target is None or target.language != "opencl" or target.subgroup_size == 1:
        return 1
    return target.subgroup_size if any(map(_needs_subgroups, kernel.walk())) else 1


def _needs_subgroups(op: Operation) -> bool:
    is_subgroup_id = isinstance(op, values.IdOp) and op.level.data in ("subgroup", "lane")
    is_subgroup_barrier = isinstance(op, matrix.OrderOp) and op.what.data == "subgroup"
    return (
        is_subgroup_id
        or is_subgroup_barrier
        or isinstance(op, values.ShuffleOp | values.BallotOp | values.SubgroupReduceOp)
    )


class SubgroupPrinter(OpenCLPrinter):
    subgroup_size = 1

    def print_kernel(self, kernel: gpu.FuncOp) -> None:
        self.subgroup_size = get_subgroup_size(kernel)
        super().print_kernel(kernel)

    def format_signature(self, kernel: gpu.FuncOp, parameters: str) -> str:
        signature = super().format_signature(kernel, parameters)
        if self.subgroup_size == 1:
            return signature
        return f"__attribute__((intel_reqd_sub_group_size({self.subgroup_size})))\n{signature}"

    def _print_all_reduce(self, type_: str, value: str, combiner: str) -> Lanes:
        for bit in range(self.subgroup_size.bit_length() - 1):
            other = f"intel_sub_group_shuffle_xor({value}, {1 << bit})"
            (value,) = self.define_variables(f"const {type_}", [_COMBINER_TEMPLATES[combiner].format(value, other)])
        return [value]

    def _format_source_lane(self, op: values.ShuffleOp) -> str:
        lane = f"(uint){self.get_scalar(op.lane)}"
        if op.mode.data == "index":
            return f"{lane} % {self.subgroup_size}"
        source = f"({_LANE_ID} {'^' if op.mode.data == 'xor' else '-'} {lane})"
        return f"{source} < {self.subgroup_size} ? {source} : {_LANE_ID}"

    def print_target_op(self, op: Operation) -> Sequence[Lanes] | None:
        if self.subgroup_size == 1 or not _needs_subgroups(op):
            return super().print_target_op(op)
        match op:
            case values.IdOp():
                operator = "/" if op.level.data == "subgroup" else "%"
                return [self.define_variables("const int", [f"({LINEAR_THREAD_ID}) {operator} {self.subgroup_size}"])]
            case values.ShuffleOp():
                (source,) = self.define_variables("const uint", [self._format_source_lane(op)])
                type_ = self.get_type_name(dtype_of(op.value))
                calls = [f"intel_sub_group_shuffle(({type_}){lane}, {source})" for lane in self.value_lanes[op.value]]
                return [self.define_variables(f"const {type_}", calls)]
            case values.BallotOp():
                (bit,) = self.define_variables("const uint", [f"(uint){self.get_scalar(op.condition)} << {_LANE_ID}"])
                return [self._print_all_reduce("uint", bit, "or")]
            case values.SubgroupReduceOp():
                type_ = self.get_type_name(dtype_of(op.value))
                return [self._print_all_reduce(type_, self.get_scalar(op.value), op.combiner.data)]
        self.print_line("sub_group_barrier(CLK_LOCAL_MEM_FENCE);")
        return []
