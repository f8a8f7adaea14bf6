"""Finding and reading target files."""

import json
import os
import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from edgequant._errors import UPGRADE, Error, suggest

from .schema import Target
from .typed import typed

_DATA = Path(__file__).parent / "data"
_FORMAT_VERSION = 1


def load_target(target: "str | os.PathLike[str] | Target") -> Target:
    """A target from its name, a TOSA specification string or the path of a target file."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | os.PathLike):
        raise Error(f"The target must be a name or a path, not {target!r}. `edgequant targets` lists the names.")
    name = os.fspath(target)
    if name in _builtin_tables():
        return typed(Target, _builtin_tables()[name], name)
    if name.upper().startswith("TOSA-") and not Path(name).is_file():
        return _tosa_target(name)
    if isinstance(target, os.PathLike) or name.endswith(".toml") or Path(name).is_file():
        return _user_target(Path(name))
    raise Error(f"There is no target {name!r}.{suggest(name, _builtin_tables())} `edgequant targets` lists them.")


def builtin_targets() -> list[Target]:
    return [load_target(name) for name in _builtin_tables()]


@cache
def _builtin_tables() -> dict[str, dict[str, Any]]:
    """A file with `accelerators` stands for one target each; one whose name starts with _ is only there to extend."""
    files = {path.stem: tomllib.loads(path.read_text()) for path in sorted(_DATA.glob("*.toml"))}

    def resolved(name: str) -> dict[str, Any]:
        table = dict(files[name])
        return _merged(resolved(table.pop("extends")), table) if "extends" in table else table

    tables = {}
    for name in (name for name in files if not name.startswith("_")):
        table = resolved(name)
        accelerators = table.pop("accelerators", [])
        for accelerator in accelerators:
            tables[accelerator] = _merged(table, {"name": accelerator, "vela": {"accelerator": accelerator}})
        if not accelerators:
            tables[name] = table | {"name": name}
    return tables


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key; any other value replaces the one before."""
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def _tosa_target(text: str) -> Target:
    from .tosa_spec import TosaSpecification

    spec, base = TosaSpecification.create_from_string(text), load_target("tosa")
    if "INT" not in spec.profiles:
        raise Error(f"{text} has no INT profile, so it cannot hold an integer model. Add +INT.")
    precisions = tuple(name for name in base.precisions if "int16" in spec.extensions or name.startswith("a8"))
    return replace(base, name=str(spec), tosa=str(spec), precisions=precisions)


def _user_target(path: Path) -> Target:
    table = read_toml(path, "target file")
    require_version(path, table.pop("format_version", _FORMAT_VERSION), _FORMAT_VERSION)
    table = {"name": path.stem, "summary": f"From {path.name}"} | table
    if "extends" in table:
        base = str(table.pop("extends"))
        if base not in _builtin_tables():
            raise Error(f"{path} extends {base!r}, which is not a built-in target.{suggest(base, _builtin_tables())}")
        table = _merged(_builtin_tables()[base], table)
    target = typed(Target, table, str(path))
    from .checks import check_names

    check_names(target, str(path))
    return target


def require_version(path: Path, version: object, known: int) -> None:
    if type(version) is not int:
        raise Error(f"{path}: format_version must be a whole number without quotes, not {version!r}.")
    if version != known:
        raise Error(f"{path} has format version {version}, and this release reads {known}. {UPGRADE}")


def read_toml(path: Path, what: str) -> dict[str, Any]:
    """A file as editors save it: UTF-8 or UTF-16, with or without a byte-order mark, with any line ends."""
    try:
        return tomllib.loads(path.read_text(json.detect_encoding(path.read_bytes())))
    except OSError as error:
        raise Error(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise Error(f"The {what} {path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise Error(f"The {what} {path} is not valid TOML: {error}.") from error
