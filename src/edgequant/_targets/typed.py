"""Plain data, as TOML or JSON gives it, checked against type annotations and made into frozen values."""

import dataclasses
import typing
from collections.abc import Mapping
from types import MappingProxyType, NoneType, UnionType
from typing import Any, TypeVar

from edgequant._errors import Error, suggest

T = TypeVar("T")
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def typed(kind: type[T], data: Any, file: str) -> T:
    return _convert(kind, data, file, "")


def _convert(kind: Any, value: Any, file: str, key: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)

    def require(holds: bool, what: str) -> None:
        if not holds:
            raise Error(f"{file}: {key or 'the file'} must be {what}, not {value!r}.")

    if origin is UnionType:
        return None if value is None and NoneType in parts else _convert(parts[0], value, file, key)
    if origin is tuple:
        require(isinstance(value, list | tuple), "a list")
        kinds = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
        require(len(kinds) == len(value), f"a list of {len(kinds)}")
        return tuple(_convert(k, v, file, f"{key}[{i}]") for i, (k, v) in enumerate(zip(kinds, value, strict=True)))
    if origin is Mapping:
        require(isinstance(value, dict), "a table")
        return MappingProxyType({name: _convert(parts[1], v, file, f"{key}.{name}") for name, v in value.items()})
    if dataclasses.is_dataclass(kind):
        require(isinstance(value, dict), "a table")
        return _record(kind, value, file, f"{key}." if key else "")
    require(type(value) is kind or (kind is float and type(value) is int), _WORDS[kind])
    return value


def _record(kind: Any, table: dict[str, Any], file: str, prefix: str) -> Any:
    hints = typing.get_type_hints(kind)
    for name in table:
        if name not in hints:
            raise Error(f"{file}: there is no field {prefix + name!r}.{suggest(name, hints)}")
    for field in dataclasses.fields(kind):
        if field.name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise Error(f"{file}: the field {prefix + field.name!r} is missing.")
    return kind(**{name: _convert(hints[name], value, file, prefix + name) for name, value in table.items()})
