"""A dispatch table from op classes to rules, which plugins can extend."""

from collections.abc import Callable
from typing import Any, cast

from xdsl.ir import Operation


class RuleTable[Rule: Callable[..., Any]]:
    """Maps op classes to rules of type `Rule`. An op class without a rule inherits that of its nearest base class."""

    def __init__(self) -> None:
        self._rules: dict[type, Rule] = {}

    def register[Function: Callable[..., Any]](self, *op_classes: type[Operation]) -> Callable[[Function], Function]:
        """Return a decorator that makes a function the rule for `op_classes`, replacing any earlier rule."""

        def register_rule(rule: Function) -> Function:
            self._rules.update(dict.fromkeys(op_classes, cast(Rule, rule)))
            return rule

        return register_rule

    def get_rule(self, op: Operation) -> Rule | None:
        """Return the rule of the first class in the method resolution order of `op` that has one, or None."""
        for op_class in type(op).__mro__:
            if op_class in self._rules:
                return self._rules[op_class]
        return None
