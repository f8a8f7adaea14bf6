"""CSV files, as spreadsheets and data loggers write them: which rows and columns hold the numbers."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from edgequant._errors import Error, suggest

from .cells import is_number, numbers
from .inputs import LABEL_NAMES, Recording

LARGEST_TABLE = 64 << 20
# In order of preference. A decimal comma makes the comma look like a separator, but never the reverse.
_SEPARATORS = "\t;|, "
_SAMPLED_ROWS = 200
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$|##+$)")  # Not #DIV/0! or the like, from a spreadsheet.
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def table_recordings(path: Path, choices: Sequence[str]) -> list[Recording]:
    """The columns of each choice, such as "ax,ay,az" or "2-4". With none, all that hold measurements."""
    separator, rows = _rows(path)
    if not (numeric := _numeric_columns(rows)):
        raise Error(f"{path} has no row of numbers. Give some, separated by commas, semicolons or tabs.")
    names, body, notes = _split(path, rows, numeric)
    label = next((column for column, name in enumerate(names) if name.lower() in LABEL_NAMES), None)

    def recording(choice: str | None) -> Recording:
        # pandas writes its index under no name.
        is_index = not names[0] and any(names)
        columns = _chosen(path, choice, names) if choice else [c for c in numeric if c != label and (c or not is_index)]
        if not columns:
            raise Error(f"{path} holds labels, but no measurements. Name the columns to read with --columns.")
        values = numbers(path, [(row.line, list(map(row.cell, columns))) for row in body], separator)
        titles = [name or str(column + 1) for column, name in enumerate(names)]
        left = [titles[c] for c in range(len(names)) if c not in columns and any(row.cell(c) for row in body)]
        unread = (f"Columns were passed over: {', '.join(left)}. --columns chooses.",) if left and not choice else ()
        labels = None if label is None else [row.cell(label) for row in body]
        about = f"the columns {', '.join(titles[column] for column in columns)}"
        return Recording(path, choice, values.shape, values.dtype, lambda: values, notes + unread, labels, about)

    return [recording(choice) for choice in choices] or [recording(None)]


def _rows(path: Path) -> tuple[str, list[_Row]]:
    """The separator, and the rows that are neither empty nor comments."""
    try:
        if path.stat().st_size > LARGEST_TABLE:
            raise Error(f"{path} is over {LARGEST_TABLE >> 20} MiB, the limit for CSV. Save it with numpy.save.")
        # Only titles can be other than ASCII, so a code page does no harm.
        text = path.read_text(json.detect_encoding(path.read_bytes()), errors="replace")

        def rows(separator: str) -> Iterator[_Row]:
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            stripped = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
            return (row for row in stripped if any(row.cells) and not _COMMENT.match(row.cells[0]))

        def rows_of_numbers(separator: str) -> int:
            return sum(
                len(row.cells) > 1 and any(map(is_number, row.cells)) for row in islice(rows(separator), _SAMPLED_ROWS)
            )

        # csv.Sniffer is misled by titles and by decimal commas.
        counts = {separator: rows_of_numbers(separator) for separator in _SEPARATORS}
        separator = next(separator for separator, count in counts.items() if 2 * count >= max(counts.values()))
        return separator, list(rows(separator))
    except (OSError, csv.Error) as error:
        raise Error(f"{path} could not be read as CSV: {error}. Save it again from a spreadsheet.") from error


def _numeric_columns(rows: list[_Row]) -> list[int]:
    """Those that hold numbers in most of the rows that hold any."""
    spread = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    found = [columns for row in spread if (columns := [c for c, cell in enumerate(row.cells) if is_number(cell)])]
    return sorted(c for c, count in Counter(chain(*found)).items() if 2 * count >= len(found))


def _split(path: Path, rows: list[_Row], numeric: list[int]) -> tuple[list[str], list[_Row], tuple[str, ...]]:
    """The columns' names, the rows of data, and a note of any rows that follow them."""

    def is_data(row: _Row) -> bool:
        cells = [cell for cell in map(row.cell, numeric) if cell]
        return 2 * sum(map(is_number, cells)) > len(cells) and not _SUMMARY.fullmatch(row.cells[0])

    start = next((index for index, row in enumerate(rows) if is_data(row)), None)
    if start is None:
        raise Error(f"{path} has no row of numbers. Give one sample or one moment a row.")
    stop = len(rows) - next(index for index, row in enumerate(reversed(rows)) if is_data(row))
    counts_up = [rows[start].cell(c) for c in numeric if c or rows[start].cell(0)]
    if not start and stop > 1 and len(counts_up) > 1 and counts_up == list(map(str, range(len(counts_up)))):
        start += not all(re.fullmatch(r"-?\d+", rows[1].cell(c)) for c in numeric)  # pandas names columns 0, 1, 2.
    # A title has fewer cells than the header, and a row of units comes after it.
    header = max(rows[:start], key=lambda row: sum(bool(row.cell(c)) for c in numeric), default=_Row(0, []))
    body = [row for row in rows[start:stop] if row.cells != header.cells]
    for row in body:
        if _SUMMARY.fullmatch(row.cells[0]) or (
            header.cells and any(row.cells[max(len(header.cells), numeric[-1] + 1) :])
        ):
            raise Error(f"{path}, line {row.line}, is not a row like the others: {row.cells!r:.80}. Mend or remove it.")
    doubtful = [row for row in rows[:start] if row is not header and any(map(is_number, row.cells))] + rows[stop:]
    notes = tuple(f"Line {row.line} was passed over, as no row of data: {row.cells!r:.60}." for row in doubtful[:3])
    width = max(len(row.cells) for row in (header, *body))
    return list(map(header.cell, range(width))), body, notes


def _chosen(path: Path, choice: str, names: list[str]) -> list[int]:
    places, columns = {name.lower(): column for column, name in reversed(list(enumerate(names)))}, []
    for word in map(str.strip, choice.split(",")):
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)
        if word and word.lower() in places:
            columns.append(places[word.lower()])
        elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= len(names):
            columns += range(int(span[1]) - 1, int(span[2] or span[1]))
        else:
            raise Error(
                f"{path} has no column {word!r}. Give names, or numbers from 1 to {len(names)}.{suggest(word, names)}"
            )
    return columns
