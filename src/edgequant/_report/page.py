"""The report as one HTML page. It has no scripts, and loads nothing."""

from collections import Counter
from collections.abc import Iterable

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
        places=_totals((entry.place.upper(), 1) for entry in report.placement),
        precisions=sorted(Counter((layer.precision, layer.reason) for layer in report.layers).items()),
    )


def _totals(amounts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """The largest first, and none that is zero."""
    totals: Counter[str] = Counter()
    for name, amount in amounts:
        totals[name] += amount
    return (+totals).most_common()
