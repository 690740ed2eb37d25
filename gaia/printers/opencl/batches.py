"""One kernel that runs a batch of launches on a CPU, where launch overhead exceeds the time of many kernels.

Each kernel becomes a function of its workgroup index. Workers read a table of launches in order, claim workgroups
from each, and wait for its last workgroup before the next launch. A worker waits only for workgroups that another has
started, so any number of workers is correct, even run serially. A worker that spins too long ends the run, and the
host starts another.

Claims follow guided self-scheduling: each takes a fraction of the remaining workgroups, down to one at the end.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from struct import Struct

from xdsl.dialects import gpu
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import BlockArgument, Operation

from gaia.dialects import gpu_attributes
from gaia.dialects.elements import dtype_of
from gaia.dialects.kernel import values
from gaia.dialects.kernel.memory import BarrierOp, get_storage_dtype
from gaia.dialects.operation import get_int, get_ints
from gaia.printers.c import Lanes
from gaia.printers.opencl.vectors import VectorPrinter

ENTRY_POINT = "run_batch"

TABLE_HEADER = Struct("=II")
"""The size in bytes of the launch records that follow, and whether a worker has stopped waiting."""

LAUNCH_HEADER = "IIQQ"
"""A `struct` format: the kernel index, the record's size, the workgroup count, and two zeroed counters.

The arguments follow, each in 8 bytes. A buffer is passed as its address.
"""

_WORKER_TEMPLATE = """
typedef struct { uint bytes, stopped; } Table;
typedef struct { uint kernel_number, bytes; ulong groups; uint drawn, done; } Launch;

#ifdef cl_intel_vec_len_hint
// Intel's compiler would otherwise spend most of its time on copies of each function for many threads at once.
__attribute__((intel_vec_len_hint(1)))
#endif
__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void %s(ulong address) {
  __global Table *table = (__global Table *)address;
  const ulong end = address + sizeof(Table) + table->bytes;
  for (ulong at = address + sizeof(Table);;) {
    __global Launch *launch = (__global Launch *)at;
    __global const ulong *a = (__global const ulong *)(launch + 1);
    const uint groups = launch->groups, number = launch->kernel_number;
    at += launch->bytes;
    uint done = 0;
    for (uint seen; (seen = __atomic_load_n(&launch->drawn, __ATOMIC_RELAXED)) < groups;) {
      const uint share = max((groups - seen) / (2 * (uint)get_num_groups(0)), 1u);
      uint group = __atomic_fetch_add(&launch->drawn, share, __ATOMIC_RELAXED);
      for (const uint last = min(group + share, groups); group < last; group++, done++)
        switch (number) {
%s
        }
    }
    if (done) __atomic_fetch_add(&launch->done, done, __ATOMIC_RELEASE);
    if (at == end) return;
    for (uint waited = 0; __atomic_load_n(&launch->done, __ATOMIC_ACQUIRE) < groups; waited++)
      if (waited == 1 << 21) {
        __atomic_store_n(&table->stopped, 1, __ATOMIC_RELAXED);
        return;
      }
    if (__atomic_load_n(&table->stopped, __ATOMIC_RELAXED)) return;
  }
}
"""


def can_be_batched(kernel: gpu.FuncOp) -> bool:
    is_single_thread = prod(get_ints(kernel.known_block_size)) == prod(get_ints(kernel.known_grid_size)[1:]) == 1
    return is_single_thread and not gpu_attributes.get_int_attribute(kernel, gpu_attributes.SHARED_ATTRIBUTE)


class BatchPrinter(VectorPrinter):
    """Prints each kernel as a function, and an entry point that dispatches on its index in `kernels`."""

    def print_program(self, kernels: Iterable[gpu.FuncOp], locations: bool = False) -> str:
        kernels = list(kernels)
        cases = [self.format_case(index, kernel) for index, kernel in enumerate(kernels)]
        return super().print_program(kernels, locations) + _WORKER_TEMPLATE % (ENTRY_POINT, "\n".join(cases))

    def format_case(self, index: int, kernel: gpu.FuncOp) -> str:
        arguments = ", ".join([*map(self.format_argument, kernel.body.block.args), "group"])
        return f"        case {index}: {kernel.sym_name.data}({arguments}); break;"

    def format_argument(self, parameter: BlockArgument) -> str:
        if isinstance(parameter.type, MemRefType):
            return f"(__global {self.TYPES[get_storage_dtype(parameter)]} *)a[{parameter.index}]"
        return f"*(__global const {self.TYPES[dtype_of(parameter)]} *)(a + {parameter.index})"

    def format_signature(self, kernel: gpu.FuncOp, parameters: str) -> str:
        """The function is `noinline`, or else the private buffers of all kernels would be on the stack together."""
        all_parameters = ", ".join(filter(None, [parameters, "int group"]))
        return f"WIDE __attribute__((noinline))\nvoid {kernel.sym_name.data}({all_parameters})"

    def print_target_op(self, op: Operation) -> Sequence[Lanes] | None:
        if isinstance(op, values.IdOp):
            return [["group" if op.level.data == "group" and not get_int(op.dimension) else "0"]]
        return [] if isinstance(op, BarrierOp) else super().print_target_op(op)
