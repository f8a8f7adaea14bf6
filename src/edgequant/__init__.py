"""A PyTorch model in, a verified integer model file out.

The names in `__all__` are the whole public interface. They load on first use, so that importing the package is instant.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Error": "_errors",
    "TosaSpecification": "_targets.tosa_spec",
    "compile": "_api.compile",
    "lower": "_api.compile",
    "Build": "_api.build",
    "load": "_api.build",
}
_MODULES = ("qdq",)

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
