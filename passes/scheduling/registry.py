"""Names, deduplicates and calls the kernels that a scheduling pass adds to a module."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

from xdsl.dialects.builtin import LocationAttr, ModuleOp, SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolOpInterface

from gaia.dialects import domain
from gaia.dialects.operation import erase_op, erase_unused_ops
from gaia.dialects.opnode import FusedOp, NamedOp
from gaia.passes.error_locations import attach_error_location
from gaia.passes.scheduling.common.kernel_builder import LaunchConfig

MAX_NAME_WORDS = 4
"""A kernel is named after at most this many of the ops that it computes."""


class KernelRegistry:
    """The one place where scheduling creates a `domain.func` or a `domain.call`."""

    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._used_names = _collect_symbol_names(module)
        self._definitions: dict[tuple[Operation, Hashable], Any] = {}

    def get_or_define[T](self, op: Operation, key: Hashable, define: Callable[[], T]) -> T:
        """Returns the result of `define`, which runs only for the first op with this `key` in each host function."""
        if (scoped_key := (self._find_host_function(op), key)) not in self._definitions:
            try:
                self._definitions[scoped_key] = define()
            except Exception as error:
                attach_error_location(error, op)
                raise
        return cast(T, self._definitions[scoped_key])

    def define_kernel(self, body: Block, launch: LaunchConfig, output_count: int, ops: Sequence[Operation]) -> str:
        """Inserts a `domain.func` that computes `ops` before their host function, and returns its unique name."""
        erase_unused_ops(body)
        name = self._reserve_name(ops)
        function = domain.FuncOp.of(
            regions=[Region(body)],
            location=ops[-1].location,
            sym_name=name,
            grid=[launch.workgroup_count],
            group=[launch.thread_count],
            outputs=output_count,
            occupancy=launch.occupancy,
            cluster=launch.cluster_size,
        )
        Rewriter.insert_op(function, InsertPoint.before(self._find_host_function(ops[0])))
        return name

    def emit_call(
        self,
        name: str,
        inputs: Sequence[SSAValue],
        result_types: Sequence[Attribute],
        *,
        before: Operation,
        inits: Mapping[int, SSAValue] | None = None,
        reuse_pairs: Sequence[int] = (),
        location: LocationAttr | None = None,
    ) -> domain.CallOp:
        """Inserts a call of the kernel `name` before the op `before`, whose location is the default.

        `inits` holds the initial contents of outputs, by output index. `reuse_pairs` is from `find_reuse_pairs`.
        """
        inits = inits or {}
        call = domain.CallOp.of(
            *inputs,
            *inits.values(),
            to=list(result_types),
            location=location or before.location,
            callee=SymbolRefAttr(name),
            initialized=list(inits) or None,
            reuses=list(reuse_pairs) or None,
        )
        Rewriter.insert_op(call, InsertPoint.before(before))
        return call

    def replace_with_call(
        self,
        name: str,
        ops: Sequence[Operation],
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
        *,
        inits: Mapping[int, SSAValue] | None = None,
        location: LocationAttr | None = None,
    ) -> domain.CallOp:
        """Replaces `ops` by one call of the kernel `name`, at the position of the last of them."""
        result_types = [output.type for output in outputs]
        call = self.emit_call(name, inputs, result_types, before=ops[-1], inits=inits, location=location)
        for output, result in zip(outputs, call.results, strict=True):
            output.replace_all_uses_with(result)
        for op in reversed(ops):
            erase_op(op)
        return call

    def _find_host_function(self, op: Operation) -> Operation:
        function = self._module.body.block.find_ancestor_op_in_block(op)
        assert function is not None
        return function

    def _reserve_name(self, ops: Sequence[Operation]) -> str:
        words = dict.fromkeys(re.findall(r"[a-z][a-z0-9]*", " ".join(map(_get_member_names, ops))))
        stem = "_".join(list(words)[:MAX_NAME_WORDS]) or "kernel"
        name = f"{stem}_{len(self._used_names)}" if stem in self._used_names else stem
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name


def _get_member_names(op: Operation) -> str:
    if isinstance(op, NamedOp):
        return op.label
    return op.members.data if isinstance(op, FusedOp) and op.members else ""


def _collect_symbol_names(module: ModuleOp) -> set[str]:
    symbols = [(op, op.get_trait(SymbolOpInterface)) for op in module.ops]
    return {name.data for op, trait in symbols if trait and (name := trait.get_sym_attr_name(op))}
