"""The table of rules, by ATen operator."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from torch.fx import Node

Rule: TypeAlias = Callable[..., str | list[str]]
Operand: TypeAlias = Node | float

RULES: dict[object, Rule] = {}


_Rule = TypeVar("_Rule", bound=Rule)


def register(*targets: object) -> Callable[[_Rule], _Rule]:
    """Makes the decorated function the rule of these operators."""

    def add(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(targets, rule))
        return rule

    return add
