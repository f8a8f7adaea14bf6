"""A PyTorch model in, a verified integer model file out.

`__init__.pyi` lists the whole public interface. Its names load on first use, so that importing the package is instant.
"""

from importlib import import_module
from typing import Any

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return import_module("importlib.metadata").version(__name__) if name == "__version__" else _load(name)
