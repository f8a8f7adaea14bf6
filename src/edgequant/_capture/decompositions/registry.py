"""Finding the rule for a node. A rule takes the operator's arguments in the order of its schema."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from edgequant._ops import Unsupported, read
from edgequant._torch import schema_of

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    overloads: tuple[Any, ...] = ()
    when: Callable[[fx.Node], bool] | None = None
    wide: bool | str = False  # Its parts without weights need 16 bits. A text is the report's reason.
    always: bool = False  # Even in float: the operator vanishes, folds into a neighbour, or hides a weight.
    needs: str = ""  # It is of no use where this operator has no integer kernel.
    inference_only: bool = False
    lowered: bool = False
    first: bool = False  # It is tried before the operator's other rules.

    def applies(self, node: fx.Node) -> bool:
        return node.target in self.overloads and (self.when is None or self.when(node))


_RULES: dict[Any, list[Rule]] = {}
FORMS: dict[str, Rule] = {}


def _overloads(operators: tuple[Any, ...]) -> tuple[Any, ...]:
    """A packet stands for all its overloads."""
    return tuple(
        overload
        for op in operators
        for overload in ([getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op])
    )


def decomposes(*operators: Any, **options: Any) -> Callable[[Function], Function]:
    """The rule applies where no record reads the node; with `when`, wherever that holds."""

    def register(function: Function) -> Function:
        rule = Rule(function, _overloads(operators), **options)
        for overload in rule.overloads:
            rules = _RULES.setdefault(overload, [])
            rules.insert(0 if rule.first else len(rules), rule)
        return function

    return register


def form(*operators: Any, **options: Any) -> Callable[[Function], Function]:
    """Another form of an operator that has a record. A target asks for it by the function's name."""

    def register(function: Function) -> Function:
        FORMS[function.__name__] = Rule(function, _overloads(operators), **options)
        return function

    return register


def decomposition_of(node: Any, training: bool) -> Rule | None:
    if not (schema := schema_of(node.target)) or schema.is_mutable:
        return None
    known = read(node) is not None
    for rule in _RULES.get(node.target, ()):
        if rule.applies(node) and (rule.when or not known):
            return None if training and rule.inference_only else rule
    if known or not node.target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return None
    return Rule(_torchs_own(node.target), lowered=True)


def is_always_rewritten(node: fx.Node) -> bool:
    return any(rule.always for rule in _RULES.get(node.target, ()))


def _torchs_own(overload: Any) -> Callable[..., Any]:
    """torch defines many operators, such as einsum and movedim, purely in terms of others."""

    def function(*given: Any) -> Any:
        pairs = list(zip(schema_of(overload).arguments, given, strict=True))
        keywords = {argument.name: value for argument, value in pairs if argument.kwarg_only}
        try:
            return overload(*given[: len(given) - len(keywords)], **keywords)
        except RuntimeError as error:
            raise Unsupported("it has no integer form") from error

    return function
