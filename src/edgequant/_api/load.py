"""Opening a saved build. It needs no torch."""

import json
import os
from pathlib import Path

from edgequant._backends.table import open_runtime
from edgequant._build.build import Build
from edgequant._build.storage import REPORT, read_build
from edgequant._errors import Error
from edgequant._report import Report


def load(folder: str | os.PathLike[str]) -> Build:
    """Open a saved build. This runs no code from the folder, reads nothing outside it, and checks every file."""
    manifest, files = read_build(Path(folder))
    try:
        report = Report.from_dict(json.loads(files[REPORT]))
    except (Error, ValueError, RecursionError) as error:
        raise Error(f"{Path(folder, REPORT)} is not a valid report: {error}. Compile and save again.") from error
    return Build(manifest, {role: files[name] for role, name in manifest.files.items()}, report, open_runtime)
