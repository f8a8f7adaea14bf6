"""The report as one HTML page. It has no scripts, and loads nothing."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files

from .report import Report
from .text import counted, estimated, heading, measured, named, verified

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_TOP_LAYERS = 8


class _Markup(str):
    """Text that is HTML already. Any other is escaped on its way into an element."""


def _tag(name: str, *children: object, kind: str = "", **attributes: str) -> _Markup:
    given = attributes | {"class": kind}
    opening = name + "".join(f' {key}="{escape(value)}"' for key, value in given.items() if value)
    inner = "".join(child if isinstance(child, _Markup) else escape(str(child)) for child in children)
    return _Markup(f"<{opening}>{inner}</{name}>")


def as_html(report: Report) -> str:
    head = _tag(
        "head",
        _Markup(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        _tag("title", f"edgequant: {heading(report)}"),
        _tag("style", _Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))),
    )
    sections = {
        "What to try": _list(report.advice),
        "Error by layer": _errors(report),
        "Cost by layer": _costs(report),
        "Placement": _placement(report),
        "Interface": _interface(report),
        "Precisions": _precisions(report),
        "Files": _files(report),
        "Notes": _list(report.notes),
    }
    shown = (_tag("section", _tag("h2", title), *parts) for title, got in sections.items() if (parts := list(got)))
    return f"<!doctype html>\n{_tag('html', head, _tag('body', _verdict(report), *shown), lang='en')}\n"


def _verdict(report: Report) -> _Markup:
    if report.warnings:
        kind, words = "warned", f"{counted(len(report.warnings), 'warning')} to read before you deploy"
    elif report.measured_in is None:
        kind, words = "warned", "Built, but not run"
    else:
        kind, words = "good", "Verified, and within the budget" if report.goals else "Verified, with no warnings"
    tiles = (_tag("div", _tag("b", value), _tag("span", label)) for label, value in _figures(report))
    sources = [f"Accuracy: {measured(report)}."]
    sources += [f"{estimated(report.npu)}."] if report.npu else []
    sources += [f"Budget: {'; '.join(map(str, report.goals))}."] if report.goals else []
    return _tag(
        "header",
        _tag("p", f"edgequant · {heading(report)}", kind="quiet"),
        _tag("h1", words, kind=kind),
        *(_tag("p", warning, kind="warning") for warning in report.warnings),
        _tag("div", *tiles, kind="tiles"),
        _tag("p", " ".join(sources), kind="quiet"),
    )


def _figures(report: Report) -> Iterator[tuple[str, str]]:
    if report.sqnr_db is not None:
        yield "SQNR" + " of the worst output" * (len(report.outputs) > 1), f"{report.sqnr_db:.1f} dB"
    if report.top1_agreement is not None:
        yield "top-1 agreement", f"{report.top1_agreement:.1%}"
    if npu := report.npu:
        yield f"cycles, {npu.milliseconds:.2f} ms", f"{npu.cycles:,}"
        yield "flash", f"{npu.flash_kib:,.1f} KiB"
        yield "SRAM", f"{npu.sram_kib:,.1f} KiB"
    else:
        yield from ((name, _kib(size)) for name, size in list(report.file_bytes.items())[:1])
    if report.arena_bytes:
        yield "arena, on this host", _kib(report.arena_bytes)


def _kib(size: float) -> str:
    return f"{size / 1024:,.1f} KiB"


def _list(lines: Sequence[str]) -> Iterator[_Markup]:
    if lines:
        yield _tag("ul", *(_tag("li", line) for line in lines))


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[_Markup]:
    if body := [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]:
        yield _tag("div", _tag("table", _tag("tr", *(_tag("th", title) for title in titles)), *body), kind="scroll")


def _folded(summary: str, parts: Iterable[_Markup]) -> Iterator[_Markup]:
    if inside := list(parts):
        yield _tag("details", _tag("summary", summary), *inside)


def _bar(label: str, figure: str, **lengths: float) -> _Markup:
    """One row of a chart. Lengths are fractions of its width, named by their colour."""
    pieces = (_tag("i", kind=kind, style=f"width:{length:.2%}") for kind, length in lengths.items())
    return _tag("div", _tag("span", label, title=label), _tag("div", *pieces), _tag("b", figure), kind="bar")


def _chart(bars: Sequence[_Markup]) -> Iterator[_Markup]:
    yield from bars[:_TOP_LAYERS]
    yield from _folded(f"{len(bars) - _TOP_LAYERS} more", bars[_TOP_LAYERS:])


def _errors(report: Report) -> Iterator[_Markup]:
    if ranking := report.ranking:
        keys = (_tag("span", _tag("i", kind=kind), kind, kind="key") for kind in ("weights", "activations"))
        yield _tag("p", "Each layer's estimated share of the output error, from rounding its", *keys, kind="quiet")
        yield from _chart(
            [
                _bar(
                    f"{named(layer.module)} · {layer.operators} · {layer.precision}",
                    f"{layer.error:.1%}",
                    weights=layer.weight_error / ranking[0].error,
                    activations=layer.activation_error / ranking[0].error,
                )
                for layer in ranking
            ]
        )
    if len(report.outputs) > 1:
        yield from _table(("Output", "SQNR"), ((output.name, f"{output.sqnr_db:.1f} dB") for output in report.outputs))


def _costs(report: Report) -> Iterator[_Markup]:
    def chart(title: str, kind: str, amounts: Mapping[str, int], spelled: Callable[[int], str]) -> Iterator[_Markup]:
        if ranked := (+Counter(amounts)).most_common():
            bars = [_bar(named(name), spelled(amount), **{kind: amount / ranked[0][1]}) for name, amount in ranked]
            yield _tag("div", _tag("h3", title), *_chart(bars))

    cycles: Counter[str] = Counter()
    flash: Counter[str] = Counter()
    for cost in report.layer_costs:
        cycles[cost.module] += cost.cycles
    for layer in report.layers:
        flash[layer.module] += layer.flash_bytes
    if charts := [
        *chart("Cycles, as Vela estimates them", "cycles", cycles, "{:,}".format),
        *chart("Flash, estimated from the weights", "flash", flash, _kib),
    ]:
        yield _tag("div", *charts, kind="columns")


def _placement(report: Report) -> Iterator[_Markup]:
    places = Counter(entry.place.upper() for entry in report.placement)
    for place, count in places.most_common():
        yield _bar(place, counted(count, "operator"), cycles=count / len(report.placement))
    titles = "Module", "Operator", "Runs on", "Why"
    rows = [(named(entry.module), entry.operator, entry.place.upper(), entry.reason) for entry in report.placement]
    refused = [row for row in rows if row[3]]
    if npu := report.npu:
        yield _tag("p", f"Vela made {counted(npu.delegates, 'delegate')}.", kind="quiet")
        refused = refused or [(entry.module, entry.operator, "CPU", entry.reason) for entry in npu.cpu_operators]
    yield from _table(titles, refused)
    yield from _list([f"Outside the delegate: {entry}" for entry in report.undelegated])
    yield from _folded("Every operator", _table(titles, rows))


def _interface(report: Report) -> Iterator[_Markup]:
    return _table(
        ("", "Name", "Type", "Shape", "The model's axes", "Scale", "Zero point"),
        (
            (port.side, port.name, port.dtype, list(port.shape), list(port.permutation))
            + (("", "") if port.scale is None else (f"{port.scale:.8g}", port.zero_point))
            for port in report.interface
        ),
    )


def _precisions(report: Report) -> Iterator[_Markup]:
    counts = Counter((layer.precision, layer.reason) for layer in report.layers)
    yield from _table(("Precision", "Why", "Layers"), ((*key, count) for key, count in sorted(counts.items())))
    yield from _list([f"In float: {entry}" for entry in report.float_operators])
    rows = ((named(layer.module), layer.operators, layer.precision, layer.reason) for layer in report.layers)
    yield from _folded("Every layer", _table(("Module", "Operators", "Precision", "Why"), rows))


def _files(report: Report) -> Iterator[_Markup]:
    yield from _table(("File", "Size"), ((name, _kib(size)) for name, size in report.file_bytes.items()))
    yield from _list([verified(check) for check in report.checks])
    if report.operators:
        yield _tag("p", ", ".join(f"{count} {name}" for name, count in report.operators.items()), kind="quiet")
