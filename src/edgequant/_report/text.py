"""The report for a terminal."""

from collections.abc import Iterable

from .report import Npu, Report


def as_text(report: Report) -> str:
    effort = f", effort {report.effort}" if report.effort else ""
    sections = {
        "Warning": report.warnings,
        "Accuracy": _accuracy(report),
        "Verified": [
            f"{check.file} in {check.runtime}: {check.tensors} tensors, at most "
            f"{_count(check.worst_steps, 'step')} from the simulation"
            for check in report.checks
        ],
        "Files": [f"{name}  {size / 1024:,.1f} KiB" for name, size in report.file_bytes.items()],
        "Operators": [", ".join(f"{count} {name}" for name, count in report.operators.items())],
        "In float": report.float_operators,
        "Arena": [f"{report.arena_bytes:,} bytes in TFLite Micro on this host"] if report.arena_bytes else [],
        "NPU": _npu(report.npu) if report.npu else [],
        "Note": report.notes,
    }
    rows = (
        f"{'' if index else title:<10} {line}"
        for title, lines in sections.items()
        for index, line in enumerate(filter(None, lines))
    )
    return "\n".join([f"{report.target}, {report.precision}{effort}", "", *rows])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _accuracy(report: Report) -> Iterable[str]:
    for output in report.outputs:
        agreement = "" if output.top1_agreement is None else f", top-1 agreement {output.top1_agreement:.1%}"
        yield f"{output.name}: SQNR {output.sqnr_db:.1f} dB{agreement}"
    yield f"in {report.measured_in}, {report.measured_on}" if report.measured_in else "not run"


def _npu(npu: Npu) -> Iterable[str]:
    yield f"{npu.cycles:,} cycles ({npu.milliseconds:.2f} ms), SRAM {npu.sram_kib:,.1f} KiB, flash {npu.flash_kib:,.1f} KiB"
    yield f"Vela's estimates for {npu.accelerator}, {npu.system_config}, {npu.memory_mode}; not run on hardware"
    yield f"{_count(npu.delegates, 'delegate')}, {_count(len(npu.cpu_operators), 'operator')} on the CPU"
    for entry in npu.cpu_operators:
        yield f"  {entry.operator} in {entry.module}: {entry.reason}"
