"""`file.py:name` and `package.module:name`: how a command names something in the user's code."""

import importlib
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

from edgequant._errors import Error, suggest, users_code


def is_reference(source: str) -> bool:
    home, _, name = source.rpartition(":")
    return bool(home) and all(part.isidentifier() for part in name.split(".")) and not Path(source).is_file()


def resolve(source: str) -> Any:
    if not is_reference(source):
        raise Error(f"{source} names no function. Give file.py:name or package.module:name.")
    (home, _, name), folder = source.rpartition(":"), Path.cwd()
    if home.endswith(".py"):
        if not Path(home).is_file():
            raise Error(f"{home} does not exist. Check the path.")
        folder, home = Path(home).resolve().parent, Path(home).stem
        if home in sys.modules and Path(getattr(sys.modules[home], "__file__", None) or "").parent != folder:
            raise Error(f"{home}.py has the name of a module that is already in use. Rename the file.")
    sys.path.insert(0, str(folder))  # As Python does for a script, so that the user's own imports work.
    with users_code(f"Importing {home}"):
        module = importlib.import_module(home)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise Error(f"{home} has nothing named {name!r}.{suggest(name, vars(module))}") from None
