"""The report as one HTML page. It has no scripts, and loads nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from . import text
from .report import Report

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"formatted": format, "kib": text.kib, "named": text.named, "verified": text.verified}


def as_html(report: Report) -> str:
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        text=text,
        cycles=_totals((cost.module, cost.cycles) for cost in report.layer_costs),
        flash=_totals((layer.module, layer.flash_bytes) for layer in report.layers),
        plots=list(_plots(report)),
        places=_totals((entry.place.upper(), 1) for entry in report.placement),
        precisions=sorted(Counter((layer.precision, layer.reason) for layer in report.layers).items()),
    )


def _plots(report: Report) -> Iterator[dict[str, Any]]:
    """SQNR against each cost that the budget limits, or else flash. Places are in percent, from the top left."""
    limits = {goal.name: goal.limit for goal in report.goals if not goal.is_floor}
    for cost in limits or ["flash_kib"]:
        shown = [each for each in report.candidates if each.sqnr_db is not None and getattr(each, cost) is not None]
        if shown:
            across = [getattr(each, cost) for each in shown] + ([limits[cost]] if limits else [])
            up = [each.sqnr_db or 0.0 for each in shown]
            xs, ys = _spread(across), [100 - y for y in _spread(up)]
            points, limit = list(zip(shown, xs, ys, strict=False)), xs[-1] if limits else None
            yield {
                "cost": cost,
                "points": points,
                "limit": limit,
                "across": (min(across), max(across)),
                "up": (min(up), max(up)),
            }


def _spread(values: list[float]) -> list[float]:
    span = max(values) - min(values)
    return [10 + 80 * (value - min(values)) / span if span else 50 for value in values]


def _totals(amounts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """The largest first, and none that is zero."""
    totals: Counter[str] = Counter()
    for name, amount in amounts:
        totals[name] += amount
    return (+totals).most_common()
