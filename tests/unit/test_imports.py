"""Imports point one way: from the rest of `gaia` to `passes` to `dialects`, and from each stage to earlier ones."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import gaia

PACKAGE_DIRECTORY = Path(gaia.__file__).parent
PACKAGE_ORDER = [
    "dialects",
    "passes",
    "universe",
    "files",
    "printers",
    "interpreter",
    "runtime",
    "explain",
    "compiler",
    "dynamic_shapes",
    "frontend",
    "ops",
    "graphs",
    "models",
    "torch",
    "onnx",
    "sources",
    "cli",
]
"""Each may import only those before it."""

STAGE_ORDER = [
    "analysis",
    "simplification",
    "dynamic_shapes",
    "loops",
    "decomposition",
    "fusion",
    "layout",
    "scheduling",
    "bufferization",
    "lowering",
]
"""The directories of `passes`. Each may import only those before it."""


@cache
def find_modules():
    """Returns the path of each module, by name."""
    modules = {}
    for files in PACKAGE_DIRECTORY.glob("*.py"), *(child.rglob("*.py") for child in PACKAGE_DIRECTORY.iterdir()):
        for file in files:
            parts = file.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
            modules[".".join(parts).removesuffix(".__init__")] = file
    return modules


def iter_imported_names(statements, include_type_checking):
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            assert statement.level == 0, "imports are absolute"
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
        elif (
            isinstance(statement, ast.If)
            and ast.unparse(statement.test) == "TYPE_CHECKING"
            and not include_type_checking
        ):
            yield from iter_imported_names(statement.orelse, include_type_checking)
        elif not isinstance(statement, ast.expr):
            yield from iter_imported_names(ast.iter_child_nodes(statement), include_type_checking)


@cache
def build_import_graph(include_type_checking):
    """Returns the modules of `gaia` that each module imports, at its top level or inside a function."""
    modules = find_modules()
    graph = {}
    for module, path in modules.items():
        names = iter_imported_names(ast.parse(path.read_text()).body, include_type_checking)
        imported = {name if name in modules else name.rpartition(".")[0] for name in names}
        graph[module] = imported & modules.keys() - {module}
    return graph


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


@pytest.mark.parametrize(("parent", "order"), [("gaia", PACKAGE_ORDER), ("gaia.passes", STAGE_ORDER)])
def test_packages_import_only_earlier_ones(parent, order):
    graph = build_import_graph(include_type_checking=True)
    positions = {
        module: position
        for position, name in enumerate(order)
        for module in graph
        if is_within(module, f"{parent}.{name}")
    }
    violations = [
        (module, imported)
        for module, position in positions.items()
        for imported in graph[module]
        if positions.get(imported, 0) > position
    ]
    assert violations == []


def test_orders_list_every_package():
    names = [module.split(".") for module in find_modules()]
    assert {name[1] for name in names if len(name) > 1} == set(PACKAGE_ORDER)
    assert {name[2] for name in names if len(name) > 3 and name[1] == "passes"} == set(STAGE_ORDER)


def test_imports_have_no_cycle():
    TopologicalSorter(build_import_graph(include_type_checking=False)).prepare()  # Raises CycleError.


def test_heavy_libraries_load_lazily():
    code = (
        "import sys, gaia; gaia.jit, gaia.ops; print(*{'cupy', 'cuda', 'pyopencl', 'scipy', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
