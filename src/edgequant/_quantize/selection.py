"""Which precision the user chose for each part of the model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from torch import fx, nn

from edgequant._errors import Error, suggest
from edgequant._ops import module_stack
from edgequant._targets import Precision

Choice = tuple[Precision | None, str]  # None is float. The text says why.
Key = str | type
DEFAULT = "default"  # The reason where no override applies.


@dataclass
class Selection:
    """The most specific choice wins: the deepest name, then the innermost type, then the default.

    Inputs and outputs follow the operators next to them, unless `io` says otherwise.
    """

    default: Precision | None
    overrides: dict[Key, Precision | None] = field(default_factory=dict)
    io: Precision | Literal["follow"] | None = "follow"

    @classmethod
    def parse(cls, default: Precision, overrides: Mapping | None, group_size: int = 32) -> "Selection":
        if overrides is not None and not isinstance(overrides, Mapping):
            raise Error(f"overrides must be a dict from module names or types to precisions, not {overrides!r}.")
        selection = cls(default)
        for key, name in (overrides or {}).items():
            selection.override(key, None if name is None else Precision.parse(name, group_size))
        return selection

    def override(self, key: Key, precision: Precision | None) -> None:
        if not (isinstance(key, str) or (isinstance(key, type) and issubclass(key, nn.Module))):
            raise Error(f"{key!r} selects nothing. Give a module's name, a glob such as 'head.*', or a module class.")
        self.overrides[key] = precision

    def precisions(self) -> set[Precision]:
        return {p for p in (self.default, self.io, *self.overrides.values()) if isinstance(p, Precision)}

    def choose(self, node: fx.Node) -> Choice:
        inner_first = _stack(node)[::-1] if self.overrides else []
        for path, _ in inner_first:
            if names := [key for key in self.overrides if isinstance(key, str) and _names(key, path)]:
                key = max(names, key=lambda name: (name == path, len(name), name))
                return self.overrides[key], f"name {key!r}"
        for _, kind in inner_first:
            if types := [key for key in self.overrides if isinstance(key, type) and _is_a(kind, key)]:
                closest = max(types, key=lambda key: (len(key.__mro__), key.__qualname__))
                return self.overrides[closest], f"type {closest.__name__}"
        return self.default, DEFAULT

    def override_of(self, node: fx.Node) -> str | None:
        """The override that selects the node, in words."""
        reason = Selection.choose(self, node)[1]
        return None if reason == DEFAULT else reason

    def names_module_of(self, node: fx.Node) -> bool:
        """Whether the node's override is for its very module, and not for one around it or for a glob."""
        path, kind = _stack(node)[-1]
        types = (key for key in self.overrides if isinstance(key, type) and key is not nn.Module and _is_a(kind, key))
        return self.override_of(node) in (f"name {path!r}", *(f"type {key.__name__}" for key in types))

    def require_matches(self, graph: fx.Graph, modules_before: Iterable[tuple[str, str]] = ()) -> None:
        """A key that selects no operator would be silently ignored. `modules_before` are those before any folding."""
        present = modules_of(graph)
        for key in self.overrides:
            if not _matches(key, present):
                name = repr(key) if isinstance(key, str) else key.__name__
                if _matches(key, modules_before):
                    raise Error(
                        f"{name} has no operator of its own left: it does nothing in eval mode, or folds into the "
                        "layer before it, as batch norm does. Select that layer instead."
                    )
                near = (
                    suggest(key, {path for path, _ in present})
                    if isinstance(key, str)
                    else suggest(name, {kind.rpartition(".")[2] for _, kind in present})
                )
                raise Error(f"{name} matches no module that the model runs.{near}")


def modules_of(graph: fx.Graph) -> set[tuple[str, str]]:
    return {entry for node in graph.nodes if node.op == "call_function" for entry in _stack(node)}


def _stack(node: fx.Node) -> list[tuple[str, str]]:
    """A container that is never called, such as a ModuleList, has a name all the same."""
    stack: dict[str, str] = {}
    for path, kind in module_stack(node) or [("", _qualified(nn.Module))]:
        parts = path.split(".")
        for depth in range(1, len(parts)):
            stack.setdefault(".".join(parts[:depth]), "")
        stack[path] = kind
    return list(stack.items())


def _matches(key: Key, modules: Iterable[tuple[str, str]]) -> bool:
    if isinstance(key, str):
        return any(_names(key, path) for path, _ in modules)
    return any(_is_a(kind, key) for _, kind in modules)


def _names(key: str, path: str) -> bool:
    return key == path or fnmatchcase(path, key)


def _qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_a(name: str, kind: type) -> bool:
    """Export records classes by name, so subclasses are matched by theirs."""
    if kind is nn.Module:
        return bool(name)
    subclasses: list[type] = kind.__subclasses__()
    return name == _qualified(kind) or any(_is_a(name, subclass) for subclass in subclasses)
