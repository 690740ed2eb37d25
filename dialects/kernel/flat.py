"""A lossless flat form of a kernel: a list of ops whose operands and results are integer ids.

An op with regions is followed by each of them: a `block` op, whose results are the block's arguments, the block's ops,
and an `end`. A region with no block is one `no_block`. A literal's operand is its index in the pool.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xdsl.dialects.builtin import UNKNOWN_LOC, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue

from gaia.dialects.errors import GaiaError
from gaia.dialects.syntax import LITERAL

BLOCK, END, NO_BLOCK = "block", "end", "no_block"
KERNEL = "kernel"
"""In a module's op list, a placeholder for the kernel whose index is its operand."""

_KERNEL_FUNCTIONS = ("kernel.func", "gpu.func")

Fields = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class KernelOpKind:
    """An op without its operands. Types and attributes are in their text form."""

    name: str
    result_types: tuple[str, ...] = ()
    properties: Fields = ()
    attributes: Fields = ()
    regions: int = 0
    literal: bool = False
    """Whether the last operand is an index into the literal pool."""


@dataclass(frozen=True)
class KernelOp:
    kind: KernelOpKind
    operands: tuple[int, ...] = ()
    result: int | None = None
    """The first of its consecutive result ids."""
    location: str = field(default="", compare=False)

    def result_id_count(self) -> int:
        return len(self.kind.result_types)

    def result_ids(self) -> range:
        return range(0) if self.result is None else range(self.result, self.result + self.result_id_count())


@dataclass(frozen=True)
class KernelBody:
    """Ids start from 0 in each body, so equal bodies compare and hash equal in any module."""

    ops: tuple[KernelOp, ...]
    literals: tuple[str, ...]


@dataclass(frozen=True)
class FlatFunction:
    """A kernel's function op, with its name and launch sizes, and its body. A module has the same form."""

    header: KernelOp
    body: KernelBody


@dataclass(frozen=True)
class FlatModule:
    host: FlatFunction
    kernels: tuple[FlatFunction, ...]

    def to_ir(self) -> str:
        """Returns IR text for `parse_module`."""
        return "\n".join(_GenericFormWriter(self.host, self.kernels).iter_lines()) + "\n"


def flatten_module(module: Operation) -> FlatModule:
    flattener = _Flattener()
    return FlatModule(flattener.flatten_function(module), tuple(flattener.kernels))


def flatten_kernel(function: Operation) -> FlatFunction:
    return _Flattener().flatten_function(function)


def _format_fields(attributes: Mapping[str, Attribute]) -> Fields:
    return tuple(sorted((name, str(value)) for name, value in attributes.items()))


class _Flattener:
    def __init__(self) -> None:
        self.ids: dict[SSAValue, int] = {}
        self.literal_pool: dict[str, int] = {}
        self.kernels: list[FlatFunction] = []

    def flatten_function(self, op: Operation) -> FlatFunction:
        header, *ops = self.flatten_op(op)
        return FlatFunction(header, KernelBody(tuple(ops), tuple(self.literal_pool)))

    def assign_result_ids(self, values: Sequence[SSAValue], op: KernelOp) -> KernelOp:
        first_id = len(self.ids)
        self.ids.update((value, first_id + index) for index, value in enumerate(values))
        kind = replace(op.kind, result_types=tuple(str(value.type) for value in values))
        return replace(op, kind=kind, result=first_id) if values else op

    def flatten_op(self, op: Operation) -> Iterator[KernelOp]:
        properties = dict(op.properties)
        operands = [self.ids[operand] for operand in op.operands]
        if (literal := properties.pop(LITERAL, None)) is not None:
            operands.append(self.literal_pool.setdefault(str(literal), len(self.literal_pool)))
        kind = KernelOpKind(
            op.name, (), _format_fields(properties), _format_fields(op.attributes), len(op.regions), bool(literal)
        )
        location = "" if op.location == UNKNOWN_LOC else str(op.location)
        yield self.assign_result_ids(op.results, KernelOp(kind, tuple(operands), location=location))
        for region in op.regions:
            if region.blocks:
                yield self.assign_result_ids(region.block.args, KernelOp(KernelOpKind(BLOCK)))
                for inner in region.block.ops:
                    yield from self.add_kernel(inner) if inner.name in _KERNEL_FUNCTIONS else self.flatten_op(inner)
            yield KernelOp(KernelOpKind(END if region.blocks else NO_BLOCK))

    def add_kernel(self, function: Operation) -> list[KernelOp]:
        self.kernels.append(flatten_kernel(function))
        return [KernelOp(KernelOpKind(KERNEL), (len(self.kernels) - 1,))]


def _format_dictionary(fields: Iterable[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{StringAttr(name)} = {value}" for name, value in fields) + "}"


class _GenericFormWriter:
    """Writes MLIR's generic form, so that the parser and the verifiers check whatever a flat form holds."""

    def __init__(self, function: FlatFunction, kernels: Sequence[FlatFunction] = (), prefix: str = "%host") -> None:
        self.function = function
        self.kernels = list[FlatFunction | None](kernels)
        self.prefix = prefix
        self.types: dict[int, str] = {}
        self.region_suffixes: list[str] = []
        """The closing text of each open region, innermost last."""

    def iter_lines(self) -> Iterator[str]:
        for index, op in enumerate((self.function.header, *self.function.body.ops)):
            try:
                yield from self.write_op(op)
            except LookupError:
                raise GaiaError(
                    f"op {index}, {op.kind.name}, refers to a value or a region that is not there"
                ) from None
        if self.region_suffixes:
            raise GaiaError(f"a region of {self.function.header.kind.name} does not end")

    def define_results(self, op: KernelOp) -> list[str]:
        if len(op.result_ids()) != op.result_id_count() or not self.types.keys().isdisjoint(op.result_ids()):
            raise GaiaError(f"{op.kind.name} needs {op.result_id_count()} result ids of its own")
        self.types.update(zip(op.result_ids(), op.kind.result_types, strict=True))
        return [f"{self.prefix}{value_id}" for value_id in op.result_ids()]

    def write_op(self, op: KernelOp) -> Iterator[str]:
        if op.kind.name == KERNEL:
            if (kernel := self.kernels[op.operands[0]]) is None:
                raise GaiaError(f"kernel {op.operands[0]} stands in two places")
            self.kernels[op.operands[0]] = None
            yield from _GenericFormWriter(kernel, prefix="%v").iter_lines()
        elif op.kind.name == BLOCK:
            arguments = zip(self.define_results(op), op.kind.result_types, strict=True)
            yield f"^entry({', '.join(f'{name}: {type_}' for name, type_ in arguments)}):"
        else:
            yield self.region_suffixes.pop() if op.kind.name in (END, NO_BLOCK) else self.format_generic_op(op)

    def format_generic_op(self, op: KernelOp) -> str:
        kind = op.kind
        operands = list(op.operands)
        properties = list(kind.properties)
        if kind.literal:
            properties.append((LITERAL, self.function.body.literals[operands.pop()]))
        signature = f"({', '.join(self.types[value_id] for value_id in operands)}) -> ({', '.join(kind.result_types)})"
        results = f"{', '.join(self.define_results(op))} = " if kind.result_types else ""
        names = ", ".join(f"{self.prefix}{value_id}" for value_id in operands)
        head = f"{results}{StringAttr(kind.name)}({names}) <{_format_dictionary(properties)}>"
        tail = f"{_format_dictionary(kind.attributes)} : {signature} {op.location}"
        if not kind.regions:
            return f"{head} {tail}"
        if kind.regions > len(self.function.body.ops):
            raise GaiaError(f"{kind.name} has more regions than there are ops")
        self.region_suffixes += [f"}}) {tail}", *["}, {"] * (kind.regions - 1)]
        return f"{head} ({{"
