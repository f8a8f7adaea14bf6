"""The report for a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .report import Check, Core, Layer, Npu, OutputQuality, Port, Report, Tried

_MOST_LISTED = 5


def as_text(report: Report) -> str:
    sections = {
        "Warning": report.warnings,
        "Accuracy": _accuracy(report),
        "Stream": stream(report),
        "Budget": map(str, report.goals),
        "Tried": map(tried, report.candidates),
        "Error in": map(_share, report.ranking[:_MOST_LISTED]),
        "Try": report.advice,
        "Verified": map(verified, report.checks),
        "Files": [f"{name}  {kib(size)}" for name, size in report.file_bytes.items()],
        "Interface": map(_port, report.interface),
        "Precisions": _precisions(report.layers),
        "Operators": [operators(report)],
        "In float": report.float_operators,
        "Portable": report.undelegated,
        "Arena": [f"{report.arena_bytes:,} bytes{arena_source(report)}"] if report.arena_bytes else [],
        "Core": _core(report, report.core) if report.core else [],
        "NPU": _npu(report.npu) if report.npu else [],
        "Placement": _placement(report),
        "Note": report.notes,
    }
    rows = (
        f"{'' if index else title:<10} {line}"
        for title, lines in sections.items()
        for index, line in enumerate(filter(None, lines))
    )
    return "\n".join([heading(report), "", *rows])


def heading(report: Report) -> str:
    return f"{report.target}, {report.precision}" + (f", effort {report.effort}" if report.effort else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def kib(size: float) -> str:
    return f"{size / 1024:,.1f} KiB"


def operators(report: Report) -> str:
    return ", ".join(f"{count} {name}" for name, count in report.operators.items())


def named(module: str) -> str:
    return module or "forward"


def verified(check: Check) -> str:
    compared = counted(check.tensors, "tensor" if check.sqnr_db is None else "output")
    gaps = [] if check.sqnr_db is None else [f"{check.sqnr_db:.1f} dB"]
    gaps += [] if check.worst_steps is None else [f"at most {counted(check.worst_steps, 'step')}"]
    return f"{check.file} in {check.runtime}: {compared}, {' and '.join(gaps)} from the simulation"


def measured(report: Report) -> str:
    if report.measured_in:
        return f"in {report.measured_in}, {report.measured_on}"
    return f"not run; simulated {report.measured_on}" if report.outputs else "not run"


def weights(npu: Npu) -> str:
    return "weights in SRAM" if npu.weights_in_sram else "flash"


def estimated(npu: Npu) -> str:
    return f"Vela's estimates for {npu.accelerator}, {npu.system_config}, {npu.memory_mode}; not run on hardware"


def emulated(core: Core) -> str:
    return f"Counted on {core.name} in QEMU, where it gave the host's bits: instructions, not cycles"


def arena_source(report: Report) -> str:
    """A plan of our own is exact. An interpreter's is a bound, which holds its records and its kernels' scratch."""
    return " for TFLite Micro" if report.npu or any("Micro" in check.runtime for check in report.checks) else ""


def _core(report: Report, core: Core) -> Iterable[str]:
    yield f"{core.instructions:,} instructions, stack {core.stack_bytes:,} bytes, flash {core.flash_bytes:,} bytes"
    yield emulated(core)
    for cost in sorted(report.layer_costs, key=lambda cost: -cost.cycles)[:_MOST_LISTED]:
        yield f"{cost.cycles:>12,}  {named(cost.module)}"


def spread(interval: tuple[float, float] | None, form: str) -> str:
    return " ({:{form}} to {:{form}})".format(*interval, form=form) if interval else ""


def figures(output: OutputQuality) -> str:
    parts = [f"SQNR {output.sqnr_db:.1f} dB{spread(output.sqnr_interval, '.1f')}"]
    if output.perplexity:
        parts.insert(0, f"perplexity {output.perplexity:,.2f} against float's {output.float_perplexity:,.2f}")
    if output.top1_agreement is not None:
        kind = "next-token" if output.perplexity else "top-1"
        parts.append(f"{kind} agreement {output.top1_agreement:.1%}{spread(output.agreement_interval, '.0%')}")
    others = {"typical sample": output.typical_db, "variation alone": output.varying_db}
    return ", ".join(parts + [f"{name} {value:.1f} dB" for name, value in others.items() if value is not None])


def _accuracy(report: Report) -> Iterable[str]:
    yield from (f"{output.name}: {figures(output)}" for output in report.outputs)
    yield measured(report)


def stream(report: Report) -> Iterable[str]:
    for output in (output for output in report.outputs if output.over_time_db):
        levels = ", ".join(f"{each:.1f}" for each in output.over_time_db)
        trend = "grows" if output.grows_worse else "does not grow"
        yield f"{output.name}: {levels} dB by quarters, so its error {trend} with time"
    for state in report.state:
        how = "it accumulates" if state.accumulates else "it only holds past values"
        yield f"state {state.input}, from {state.output}: {state.dtype}; {how}"


def tried(candidate: Tried) -> str:
    forms = {
        "sqnr_db": "{:.1f} dB",
        "cycles": "{:,.0f} cycles",
        "flash_kib": "flash {:,.1f} KiB",
        "sram_kib": "SRAM {:,.1f} KiB",
    }
    figures = (form.format(value) for name, form in forms.items() if (value := getattr(candidate, name)) is not None)
    return f"{candidate.means}: {', '.join(figures)}" + " (chosen)" * candidate.is_chosen


def _share(layer: Layer) -> str:
    parts = f"weights {layer.weight_error:.0%}, activations {layer.activation_error:.0%}"
    return f"{layer.error:>4.0%}  {named(layer.module)} ({layer.operators}, {layer.precision}): {parts}"


def _port(port: Port) -> str:
    moved = (
        "" if port.permutation == tuple(sorted(port.permutation)) else f", the model's axes {list(port.permutation)}"
    )
    grid = "" if port.scale is None else f", scale {port.scale:.6g}, zero point {port.zero_point}"
    return f"{port.side} {port.name}: {port.dtype} {list(port.shape)}{moved}{grid}"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _precisions(layers: Sequence[Layer]) -> Iterable[str]:
    """Nothing, where the heading has said it all."""
    modules = defaultdict(list)
    for layer in layers:
        modules[layer.precision, layer.reason].append(named(layer.module))
    if any(reason != "default" for _, reason in modules):
        yield from (f"{precision} ({reason}): {_some(names)}" for (precision, reason), names in sorted(modules.items()))


def _npu(npu: Npu) -> Iterable[str]:
    memory = f"SRAM {npu.sram_kib:,.1f} KiB, {weights(npu)} {npu.flash_kib:,.1f} KiB"
    memory += f", DRAM {npu.dram_kib:,.1f} KiB" if npu.dram_kib else ""
    yield f"{npu.cycles:,} cycles ({npu.milliseconds:.2f} ms), {memory}"
    yield estimated(npu)
    yield f"{counted(npu.delegates, 'delegate')}, {counted(len(npu.cpu_operators), 'operator')} on the CPU"
    for entry in npu.cpu_operators:
        yield f"  {entry.operator} in {entry.module}: {entry.reason}"


def _placement(report: Report) -> Iterable[str]:
    places = [entry.place.upper() for entry in report.placement]
    yield ", ".join(f"{counted(places.count(place), 'operator')} on the {place}" for place in dict.fromkeys(places))
    for entry in report.placement:
        if entry.reason and not report.npu:  # Vela's own list is shown already.
            yield f"  {entry.operator} in {named(entry.module)}, on the {entry.place.upper()}: {entry.reason}"
