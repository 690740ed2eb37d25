"""Nested tuples, lists, dicts and dataclasses, as a structure and its leaves."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

type Structure = tuple[type, Any, tuple[Structure, ...]] | None
"""A container's type, its keys and its children's structures; None for a leaf."""


def unpack_container(tree: Any) -> tuple[Any, Iterable[Any]] | None:
    """The keys and children of a container."""
    cls = type(tree)
    if cls is tuple or cls is list or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return None, tree if cls is list or cls is tuple else tuple.__iter__(tree)
    if cls is dict or cls is OrderedDict:
        return tuple(tree), tree.values()
    if cls is defaultdict:
        return (tree.default_factory, *tree), tree.values()
    if hasattr(cls, "__dataclass_fields__"):
        names = tuple(getattr(tree, "__dict__", None) or [field.name for field in dataclasses.fields(tree)])
        return names, [getattr(tree, name) for name in names]
    return None


def pack_container(cls: Any, keys: Any, children: list[Any]) -> Any:
    if keys is None:
        return children if cls is list else tuple.__new__(cls, children)
    if cls is defaultdict:
        return cls(keys[0], zip(keys[1:], children, strict=True))
    if issubclass(cls, dict):
        return cls(zip(keys, children, strict=True))
    instance = object.__new__(cls)
    for name, child in zip(keys, children, strict=True):
        object.__setattr__(instance, name, child)
    return instance


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    if (opened := unpack_container(tree)) is None:
        leaves.append(tree)
        return None
    return type(tree), opened[0], tuple([_flatten(child, leaves) for child in opened[1]])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    cls, keys, children = structure
    return pack_container(cls, keys, [_unflatten(child, leaves) for child in children])


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def walk_containers(structure: Structure) -> Iterator[tuple[type, Any]]:
    """The type and the keys of each container."""
    if structure is not None:
        yield structure[:2]
        for child in structure[2]:
            yield from walk_containers(child)


def map_types(function: Callable[[type], type], structure: Structure) -> Structure:
    if structure is None:
        return None
    cls, keys, children = structure
    return function(cls), keys, tuple(map_types(function, child) for child in children)


def list_items(container: Any) -> tuple[Any, ...]:
    """The elements of a tuple, list, set or deque; the keys and then the values of a dict."""
    if isinstance(container, dict):
        return (*container, *container.values())
    return tuple(tuple.__iter__(container) if isinstance(container, tuple) else container)
