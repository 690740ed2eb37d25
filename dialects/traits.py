"""The trait through which xDSL's `canonicalize` and `gaia-canonicalize` find the patterns of Gaia's ops."""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from xdsl.ir import Operation
from xdsl.traits import HasCanonicalizationPatternsTrait

if TYPE_CHECKING:
    from xdsl.pattern_rewriter import RewritePattern

type PatternTable = Mapping[type[Operation], tuple[RewritePattern, ...]]


def _load_pattern_table() -> PatternTable:
    """The patterns import the ops that have this trait, so they are loaded on first use."""
    return cast("PatternTable", resolve_name("gaia.dialects.canonicalization:PATTERNS"))


class Canonicalizable(HasCanonicalizationPatternsTrait):
    """The op has the patterns that `gaia.dialects.canonicalization.PATTERNS` lists for its class or a base class."""

    def get_patterns(self, op: type[Operation]) -> tuple[RewritePattern, ...]:
        table = _load_pattern_table()
        return tuple(pattern for op_class in op.__mro__ for pattern in table.get(op_class, ()))

    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return tuple(pattern for patterns in _load_pattern_table().values() for pattern in patterns)
