"""Composes the fragments in python_fragments/ into the source text of seeded programs.

A fragment starts with `=== name`, followed by its module-level definitions and by these sections:

    --- body        statements that map `x`, a float64 array of shape (row_count, 4), to another such array
    --- terms       in place of a body, one expression a line; each makes a fragment that adds it to `x`, so that one
                    term that forces a retrace cannot hide a missing guard on another
    --- argument    an expression that the caller evaluates for each call; the body receives it as `argument$`
    --- mutations   one statement a line; a random one may run before a call, with `step` set to the call's number

`$` becomes a suffix that is unique in the program. A fragment with a `CHILDREN` line is a wrapper: the bodies of other
fragments replace that line, and `PARAMETERS` becomes the names that they need. All values are small dyadic rationals,
so results are exact in any order of evaluation.
"""

import random
import re
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

PRELUDE = """
import abc, array, collections, contextlib, contextvars, copy, dataclasses, enum, fractions, functools, heapq, io
import itertools, json, logging, math, numbers, operator, os, pickle, queue, random, threading, types, warnings, weakref
import numpy as np
import scipy.interpolate, scipy.linalg, scipy.ndimage, scipy.sparse, scipy.special, scipy.stats
from gaia import ops
"""
CALL_COUNT = 6
MAX_DEPTH = 2
MUTATION_PROBABILITY = 0.5
WRAPPER_PROBABILITY = 0.35
CATEGORIES = ("replayed", "read_only", "effects")
"""The fragment files: forms that must replay, other forms with no effect, and forms with effects or fallbacks."""

ENTRY_POINTS = (
    "@jit\ndef main(PARAMETERS):\n    CHILDREN\n    return RESULT",
    "class Main:\n    @jit\n    def run(self, PARAMETERS):\n        CHILDREN\n        return RESULT\nmain = Main().run",
)
RESULTS = ("x", "x", "x, x.sum()", "{'rows': [x[0] + 1], 'shape': x.shape, 'none': None}")
INPUTS = ("base[:{rows}, :4].copy()", "base[:{rows}, :4].copy()", "base[1:{rows} + 1, ::2]")


@dataclass(frozen=True)
class Fragment:
    name: str
    category: str
    definitions: str
    body: str
    argument: str = ""
    mutations: str = ""

    @property
    def is_wrapper(self):
        return "CHILDREN" in self.definitions + self.body


def load_fragments(category):
    text = (Path(__file__).parent / "python_fragments" / f"{category}.txt").read_text()
    for entry in re.split(r"^=== ", text, flags=re.MULTILINE)[1:]:
        name, _, content = entry.partition("\n")
        definitions, *parts = (part.strip() for part in re.split(r"^--- (\w+)$", content, flags=re.MULTILINE))
        sections = dict(zip(parts[::2], parts[1::2], strict=True))
        if "terms" not in sections:
            yield Fragment(name, category, definitions, **sections)
        for index, term in enumerate(sections.pop("terms", "").splitlines()):
            yield Fragment(f"{name}[{index}]", category, definitions, f"x = x + ({term})", **sections)


FRAGMENTS = [fragment for category in CATEGORIES for fragment in load_fragments(category)]


@dataclass(frozen=True)
class Node:
    fragment: Fragment
    number: int
    children: tuple = ()

    def expand_template(self, template):
        return expand_children(template.replace("$", f"_{self.number}"), self.children)


def walk_nodes(nodes):
    for node in nodes:
        yield from walk_nodes(node.children)
        yield node


def expand_children(template, nodes):
    parameters = ["x", *(f"argument_{node.number}" for node in walk_nodes(nodes) if node.fragment.argument)]
    bodies = "\n".join(node.expand_template(node.fragment.body) for node in nodes) or "pass"
    template = template.replace("PARAMETERS", ", ".join(parameters))
    return re.sub(r"^( *)CHILDREN$", lambda match: textwrap.indent(bodies, match[1]), template, flags=re.MULTILINE)


@dataclass(frozen=True)
class GeneratedCall:
    preparation: str
    expression: str


@dataclass(frozen=True)
class PythonProgram:
    seed: int
    nodes: tuple
    entry_point: str = ENTRY_POINTS[0]
    result: str = RESULTS[0]
    input: str = INPUTS[0]
    has_source: bool = True
    """Whether `inspect.getsource` finds the program's functions."""
    varies_shape: bool = False

    @property
    def must_replay(self):
        return all(node.fragment.category == "replayed" for node in walk_nodes(self.nodes))

    def render_source(self):
        definitions = [node.expand_template(node.fragment.definitions) for node in walk_nodes(self.nodes)]
        entry_point = expand_children(self.entry_point.replace("RESULT", self.result), self.nodes)
        return "\n".join([*filter(None, definitions), entry_point, ""])

    def list_calls(self):
        nodes = list(walk_nodes(self.nodes))
        arguments = ["x", *(node.expand_template(node.fragment.argument) for node in nodes if node.fragment.argument)]
        calls = []
        for step in range(1, CALL_COUNT + 1):
            statements = [f"step = {step}", "base = (np.arange(72.0).reshape(9, 8) * step + step) % 7 - 2"]
            statements.append("x = " + self.input.format(rows=step + 1 if self.varies_shape else 2))
            for node in nodes:
                # One stream for each node and step, so that a reduction keeps the other nodes' mutations.
                generator = random.Random(f"{self.seed} {node.number} {step}")
                mutations = node.expand_template(node.fragment.mutations).splitlines()
                if step > 1 and mutations and generator.random() < MUTATION_PROBABILITY:
                    statements.append(generator.choice(mutations))
            calls.append(GeneratedCall("\n".join(statements), f"main({', '.join(arguments)})"))
        return calls

    def render_listing(self):
        names = ", ".join(node.fragment.name for node in walk_nodes(self.nodes))
        lines = [f"# seed {self.seed}: {names} (must_replay={self.must_replay}, has_source={self.has_source})"]
        lines.append(self.render_source())
        for index, call in enumerate(self.list_calls()):
            lines.append("; ".join([*call.preparation.splitlines(), call.expression]) + f"  # call {index}")
        return "\n".join(lines)


def generate_program(seed):
    generator = random.Random(seed)
    categories = CATEGORIES[: generator.choice((1, 1, 2, 2, 3, 3, 3))]
    numbers = iter(range(1000))

    def generate_node(depth):
        is_wrapper = depth < MAX_DEPTH and generator.random() < WRAPPER_PROBABILITY
        category = generator.choice((*categories, categories[-1]))
        fragment = generator.choice([f for f in FRAGMENTS if f.category == category and f.is_wrapper == is_wrapper])
        children = tuple(generate_node(depth + 1) for _ in range(generator.randint(1, 2))) if is_wrapper else ()
        return Node(fragment, next(numbers), children)

    return PythonProgram(
        seed,
        nodes=tuple(generate_node(0) for _ in range(generator.randint(1, 3))),
        entry_point=generator.choice(ENTRY_POINTS),
        result=generator.choice(RESULTS),
        input=generator.choice(INPUTS),
        has_source=generator.random() < 0.7,
        varies_shape=generator.random() < 0.1,
    )


def list_single_fragment_programs():
    return [PythonProgram(index, (Node(fragment, 0),)) for index, fragment in enumerate(FRAGMENTS)]


def remove_one_node(nodes):
    for index, node in enumerate(nodes):
        replacements = [(), node.children] if node.children else [()]
        replacements += [(replace(node, children=children),) for children in remove_one_node(node.children)]
        for replacement in replacements:
            yield nodes[:index] + replacement + nodes[index + 1 :]


def list_reductions(program):
    """List the programs that have one node fewer than `program`, or default settings."""
    reductions = [replace(program, nodes=nodes) for nodes in remove_one_node(program.nodes) if nodes]
    default = PythonProgram(program.seed, program.nodes)
    return reductions if default == program else [*reductions, default]
