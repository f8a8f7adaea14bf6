"""Plain data, as TOML or JSON gives it, checked against type annotations and made into frozen values."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from edgequant._errors import Error, suggest

T = TypeVar("T")
_WORDS = {"string": "text", "int": "a whole number", "float": "a number", "bool": "true or false", "tuple": "a list"}
_WORDS |= {"dict": "a table", "dataclass": "a table"}
_UNKNOWN = "unexpected_keyword_argument"
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def typed(kind: type[T], data: Any, file: str, *, unknown_fields: Literal["forbid", "ignore"] = "forbid") -> T:
    # Only from JSON does the strict mode take a list for a tuple, and a table for a dataclass.
    text = json.dumps(data, ensure_ascii=False, default=str).encode(errors="replace")
    try:
        return _adapter(kind).validate_json(text, strict=True, extra=unknown_fields)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != _UNKNOWN)  # A misspelt field is missing too.
    key = ".".join(map(str, fault["loc"])) or "the file"
    if fault["type"] == _UNKNOWN:
        schema = _adapter(kind).json_schema()
        names = {name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", ())}
        raise Error(f"{file}: there is no field {key!r}.{suggest(str(fault['loc'][-1]), names)}")
    if fault["type"] == "missing":
        raise Error(f"{file}: the field {key!r} is missing.")
    if words := _WORDS.get(fault["type"].removesuffix("_type")):
        raise Error(f"{file}: {key} must be {words}, not {fault['input']!r:.80}.")
    raise Error(f"{file}: {key} cannot be {fault['input']!r:.80}. {fault['msg']}.")
