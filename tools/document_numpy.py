"""Writes the tables of docs/numpy.md from the code. The text above the marker is written by hand."""

import inspect
import textwrap
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import numpy as np

from gaia import ops
from gaia.frontend.numpy.ufuncs import FORMULAS
from gaia.frontend.registry import REGISTRY
from gaia.frontend.tracer import METHODS, Tracer

PAGE = Path(__file__).parents[1] / "docs" / "numpy.md"
MARKER = "<!-- tools/document_numpy.py writes the rest. -->\n"
NAMESPACES: dict[str, ModuleType | type] = {
    "": np,
    "linalg.": np.linalg,
    "fft.": np.fft,
    "lib.stride_tricks.": np.lib.stride_tricks,
    "ufunc.": np.ufunc,
}


def format_names(names: Iterable[str]) -> str:
    return " ".join(f"`{name}`" for name in sorted(names))


def list_public_names(functions: Iterable[object]) -> list[str]:
    """Returns every public NumPy name of `functions`."""
    wanted = set(map(id, functions))
    return [
        prefix + name
        for prefix, namespace in NAMESPACES.items()
        for name, value in vars(namespace).items()
        if id(value) in wanted and not name.startswith("_")
    ]


def render_page() -> str:
    rows = {"Ufuncs": list_public_names(FORMULAS)}
    for topic in sorted({entry.topic for entry in REGISTRY.values()}):
        rows[topic] = list_public_names(function for function, entry in REGISTRY.items() if entry.topic == topic)
    attributes = (name for name in (*METHODS, *vars(Tracer)) if hasattr(np.ndarray, name))
    rows["Array methods and attributes"] = [name for name in attributes if not name.startswith("_")]
    lines = ["", "## Supported functions", "", "| Topic | Names |", "| --- | --- |"]
    lines += [f"| {topic} | {format_names(names)} |" for topic, names in rows.items()]
    lines += ["", "## gaia.ops", ""]
    for name in ops.__all__:
        function = inspect.unwrap(getattr(ops, name))
        signature = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        call = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
        entry = " ".join(f"- `{call}`: {function.__doc__}".split())
        lines += textwrap.wrap(entry, 120, subsequent_indent="  ", break_on_hyphens=False)
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
