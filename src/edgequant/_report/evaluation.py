"""Builds beside their float model, on data that neither has seen."""

from collections.abc import Sequence
from dataclasses import dataclass

_MOST_CHANGES_SHOWN = 10


@dataclass(frozen=True)
class Change:
    """A sample to which a build gives another class than the float model does. `sample` is its file, or its index."""

    sample: str | int
    float_answer: int
    answer: int
    label: int | None = None


@dataclass(frozen=True)
class Evaluation:
    """One build. What cannot be told, such as accuracy without labels, is None. The costs are its report's."""

    name: str
    samples: int
    sqnr_db: float  # Of the worst output.
    agreement: float | None
    accuracy: float | None
    float_accuracy: float | None
    flash_kib: float | None
    sram_kib: float | None
    cycles: int | None
    changed: tuple[Change, ...]
    notes: tuple[str, ...]
    perplexity: float | None = None  # For a decoder, whose samples are tokens, each labelled by the next.
    float_perplexity: float | None = None

    def __str__(self) -> str:
        return str(Comparison([self]))


class Comparison(tuple[Evaluation, ...]):
    """Several builds of one model. It prints as one table."""

    def __str__(self) -> str:
        columns = {"Top-1": "{:.1%}", "Agreement": "{:.1%}", "SQNR": "{:.1f} dB", "Flash": "{:,.1f} KiB"}
        columns |= {"RAM": "{:,.1f} KiB", "Cycles": "{:,}"}
        figures: list[tuple] = [] if self[0].accuracy is None else [("float", self[0].float_accuracy, *[None] * 5)]
        figures += [(e.name, e.accuracy, e.agreement, e.sqnr_db, e.flash_kib, e.sram_kib, e.cycles) for e in self]
        if self[0].perplexity:
            columns["Perplexity"] = "{:,.2f}"
            last = [self[0].float_perplexity, *(e.perplexity for e in self)]
            figures = [(*row, perplexity) for row, perplexity in zip(figures, last, strict=True)]
        rows = [
            (
                name,
                *(
                    "-" if value is None else form.format(value)
                    for form, value in zip(columns.values(), values, strict=True)
                ),
            )
            for name, *values in figures
        ]
        parts = [table([(f"{self[0].samples:,} samples", *columns), *rows]), *map(_changes, self)]
        parts.append("\n".join(f"Note: {note}" for note in dict.fromkeys(note for e in self for note in e.notes)))
        return "\n\n".join(filter(None, parts))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _changes(evaluation: Evaluation) -> str:
    changed = evaluation.changed
    rows = [
        (f"  {c.sample}", f"{c.float_answer} -> {c.answer}", "" if c.label is None else f"label {c.label}")
        for c in changed[:_MOST_CHANGES_SHOWN]
    ]
    more = f"\n  and {len(changed) - len(rows):,} more" * (len(changed) > len(rows))
    return f"{evaluation.name} changes {len(changed):,} answer(s):\n{table(rows)}{more}" if changed else ""
