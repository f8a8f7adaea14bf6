"""Numbers as people's locales write them: 1234.5, 1,234.5 or 1.234,5."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgequant._errors import Error

_SPACERS = "' \u00a0\u202f\u2019"  # Between groups of digits, in any locale.
_OTHER_MARK = {".": ",", ",": "."}
_WITH_DECIMAL_MARK = {
    mark: re.compile(
        rf"[-+\u2212]?(((\d+|[1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|nan|inf)",
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in _OTHER_MARK.items()
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _WITH_DECIMAL_MARK.values())


def numbers(path: Path, rows: Sequence[tuple[int, list[str]]], separator: str) -> np.ndarray:
    """The cells of each line. One decimal mark serves the whole file, and no cell may read two ways."""
    cells = [(line, cell) for line, row in rows for cell in row]
    unread = {mark: [c for c in cells if not pattern.fullmatch(c[1])] for mark, pattern in _WITH_DECIMAL_MARK.items()}
    mark = min(unread, key=lambda mark: len(unread[mark]))
    for line, cell in unread[mark][:1]:
        found = f"{cell!r:.40}, which is not a number like the others" if cell else "an empty cell"
        raise Error(f"{path}, line {line}, has {found}. Mend or remove the row, or choose others with --columns.")
    if not any(unread.values()):
        # Where semicolons separate cells, a point may well separate thousands.
        for line, cell in (c for c in cells if "," in c[1] or (separator == ";" and "." in c[1])):
            raise Error(
                f"{path}, line {line}, has {cell!r}, whose mark may stand for decimals or for thousands. "
                "Save the file with commas between cells, decimal points, and no thousands separator."
            )
    plain = str.maketrans(f"{mark}\u2212", ".-", _OTHER_MARK[mark] + _SPACERS)
    return np.array([float(cell.translate(plain)) for _, cell in cells]).reshape(len(rows), -1)
