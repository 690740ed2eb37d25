"""Generates the tables of docs/dialects.md from the code. The text above the marker is written by hand."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, OptPropertyDef, Variadicity

from gaia.dialects.domain import Domain
from gaia.dialects.kernel import Kernel
from gaia.dialects.opnode import NAMED_OPS, NamedOp, OpNode
from gaia.dialects.opnode.quantization import SCHEMES
from gaia.dialects.scalars import COMBINERS, OPERATORS
from gaia.dialects.scalars.combiners import REDUCTION_COMBINERS, Combiner
from gaia.dialects.tensorop import TensorOp
from gaia.passes import PASSES

PAGE = Path(__file__).parents[1] / "docs" / "dialects.md"
MARKER = "<!-- tools/document_dialects.py writes the rest. -->\n"
KIND_NAMES = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float", "c": "complex"}
VARIADICITY_SUFFIXES = {Variadicity.OPTIONAL: "?", Variadicity.VARIADIC: "..."}
MAX_LISTED_CHOICES = 9


def format_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    escaped_rows = [
        [str(cell).replace("|", "&#124;") for cell in row] for row in (header, ["---"] * len(header), *rows)
    ]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in escaped_rows)


def format_docstring(definition: object) -> str:
    return " ".join((inspect.getdoc(definition) or "").split())


def format_names(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"`{name}`" for name in names)


def format_field(name: str, definition: object, choices: Sequence[str] = ()) -> str:
    """Formats an operand or a property, with `?` if it is optional and `...` if it is variadic."""
    variadicity = getattr(definition, "variadicity", Variadicity.SINGLE)
    suffix = "?" if isinstance(definition, OptPropertyDef) else VARIADICITY_SUFFIXES.get(variadicity, "")
    return f"`{name}{suffix}`" + (f" ({', '.join(choices)})" if 0 < len(choices) <= MAX_LISTED_CHOICES else "")


def make_op_row(cls: type[IRDLOperation]) -> list[str]:
    definition = cls.get_irdl_definition()
    choices = getattr(cls, "CHOICES", {})
    operands = [format_field(name, operand) for name, operand in definition.operands]
    properties = [format_field(name, field, choices.get(name, ())) for name, field in definition.properties.items()]
    return [f"`{cls.name}`", ", ".join(operands), ", ".join(properties), format_docstring(cls)]


def format_op_table(dialect: Dialect) -> str:
    rows = sorted(make_op_row(cls) for cls in dialect.operations if issubclass(cls, IRDLOperation))
    return format_table(f"`{dialect.name}`", ["Op", "Operands", "Properties", "Meaning"], rows)


def format_fusion_table() -> str:
    rows = []
    for predicate in (NamedOp.is_fusible, NamedOp.is_barrier):
        op_names = sorted(cls.name for cls in NAMED_OPS if getattr(cls, predicate.__name__)())
        rows.append([f"`{predicate.__name__}`", format_docstring(predicate), format_names(op_names, " ")])
    return format_table("Fusion predicates", ["Predicate", "Meaning", "True for"], rows)


def format_operator_table() -> str:
    names_by_signature: dict[tuple[int, str], list[str]] = {}
    for name, operator in sorted(OPERATORS.items()):
        kind_names = [kind_name for letter, kind_name in KIND_NAMES.items() if letter in operator.implementations]
        types = ", ".join(map(str, operator.operand_dtypes or kind_names))
        names_by_signature.setdefault((operator.arity, types), []).append(name)
    rows = [[*signature, format_names(names, " ")] for signature, names in sorted(names_by_signature.items())]
    return format_table("Scalar operators", ["Operands", "Types", "Operators"], rows)


def format_combiner_table() -> str:
    rows = []
    for name, combiner in REDUCTION_COMBINERS.items():
        tiers = "every tier" if name in COMBINERS else format_names(["opnode", "domain"])
        meaning = "" if type(combiner) is Combiner else format_docstring(type(combiner))
        rows.append([f"`{name}`", f"`{combiner.operator}`", combiner.width, tiers, meaning])
    return format_table("Combiners", ["Combiner", "Operator", "Values in a state", "Valid in", "Meaning"], rows)


def format_scheme_table() -> str:
    header = ["Scheme", "Stored as", "Weights in a block", "Elements in a block"]
    rows = [
        [f"`{name}`", scheme.storage_dtype, scheme.block_size, scheme.words_per_block]
        for name, scheme in SCHEMES.items()
    ]
    return format_table("Weight schemes", header, rows)


def format_pass_table() -> str:
    rows = []
    for name, load_pass in PASSES.items():
        cls = load_pass()
        rows.append([f"`{name}`", format_names(option.name for option in fields(cls)), format_docstring(cls)])
    return format_table("Passes", ["Pass", "Options", "What it does"], rows)


def render_page() -> str:
    tables = [
        format_op_table(TensorOp),
        format_op_table(OpNode),
        format_fusion_table(),
        format_op_table(Domain),
        format_op_table(Kernel),
        format_operator_table(),
        format_combiner_table(),
        format_scheme_table(),
        format_pass_table(),
    ]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(render_page())
