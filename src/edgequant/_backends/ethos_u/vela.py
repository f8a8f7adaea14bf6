"""Arm's Vela compiler: a TFLite or TOSA model in, an Ethos-U command stream and its estimated cost out."""

import csv
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import numpy as np

from edgequant._backends.vendor import failure, python_command, run_vendor
from edgequant._errors import Error
from edgequant._progress import step

TIMEOUT_SECONDS = 1200

_ADVICE = "Check the system config, the memory mode and any extra flags; the log names an operator that it refuses."
_OUR_FLAGS = ("--accelerator-config", "--system-config", "--memory-mode", "--output-dir", "--output-format")
_REFUSED_FLAGS = {
    **dict.fromkeys(_OUR_FLAGS, "would be overridden: the build's own options set it"),
    "--separate-io-regions": (
        "moves inputs and outputs out of the scratch memory, where both TFLite Micro and ExecuTorch put them"
    ),
    "--experimental-softmax-int16-neg-exp-range": "makes the NPU compute another softmax than the one that is verified",
}
# Vela counts SRAM that holds constants as on-chip flash, and only its log tells the two apart.
_CONSTANTS_IN_SRAM = "Changing const_mem_area from Sram to OnChipFlash"
_TYPE_FIELD = 6  # Where the table of a TFLite tensor says that its type is.
_REFUSAL = re.compile(r"^Warning \(.*?\) operator: \w+, ofm: '(.*)'.*\n((?:(?!Warning ).+\n?)*)", re.MULTILINE)


class CpuOperator(NamedTuple):
    operator: str
    output: str
    reason: str


class Layer(NamedTuple):
    """One NPU operation. It has the name of the tensor that it writes, or one that starts with it."""

    name: str
    operator: str
    cycles: int
    sram_bytes: int = 0  # In use while it runs.


@dataclass(frozen=True)
class VelaResult:
    """Cycles and seconds are Vela's estimates for the NPU alone: an operator on the CPU counts as nothing."""

    data: bytes = field(repr=False)  # A .tflite file, or if raw an .npz file.
    cycles: int
    inference_seconds: float
    sram_kib: float  # Working memory, without any weights that the memory mode keeps in SRAM.
    flash_kib: float  # Weights and other constants, wherever the memory mode puts them.
    dram_kib: float  # Working memory that the memory mode puts outside SRAM.
    weights_in_sram: bool
    npu_operators: int  # How many ethos-u custom operators, each a command stream.
    cpu_operators: list[CpuOperator]
    layers: list[Layer] = field(repr=False)


def compile_with_vela(
    model: bytes,
    suffix: Literal[".tflite", ".tosa"],
    *,
    accelerator: str,
    system_config: str,
    memory_mode: str,
    config_file: str | os.PathLike[str] | None = None,
    flags: Sequence[str] = (),
    takes_bool: bool = True,
    raw: bool = False,
) -> VelaResult:
    """`config_file` defaults to Arm's own. `raw` gives the bare command stream, so all must run on the NPU."""
    check_flags(flags)
    command = python_command("ethosu.vela", "-m", "ethosu.vela", extra="arm", purpose="Compiling for Ethos-U")
    # Where it has no booleans, Vela still tries to convert a file's own on the NPU. As int8 they stay with the CPU.
    disguised: list[bytes] = []
    if suffix == ".tflite" and not takes_bool:
        model, disguised = _retyped(model, "BOOL", "INT8")
    with TemporaryDirectory(prefix="edgequant-vela-") as name, step("Compiling with Vela"):
        folder = Path(name)
        source = folder / f"model{suffix}"
        source.write_bytes(model)
        ours = (accelerator, system_config, memory_mode, folder, "raw" if raw else "tflite")
        command += [str(source), f"--config={_config_argument(config_file)}", "--verbose-performance", *flags]
        command += [f"{flag}={value}" for flag, value in zip(_OUR_FLAGS, ours, strict=True)]
        log = run_vendor("Vela", command, timeout=TIMEOUT_SECONDS, advice=_ADVICE)
        try:
            data = (folder / ("model_vela.npz" if raw else "model_vela.tflite")).read_bytes()
            summary = (folder / f"model_summary_{system_config}.csv").read_text(errors="replace")
        except FileNotFoundError as error:
            raise failure("Vela", f"did not write {Path(error.filename).name}", log, _ADVICE) from None
        layers = _read_layers(folder / "model_per-layer.csv")
    if disguised:
        data, _ = _retyped(data, "INT8", "BOOL", disguised)
    (totals,) = csv.DictReader(summary.splitlines())
    npu_operators, cpu_operators, constant_bytes = _read_npz(data) if raw else _read_tflite(data, log)
    flash_kib, dram_kib = _outside_sram(totals, constant_bytes / 1024)
    return VelaResult(
        data=data,
        cycles=round(float(totals["cycles_total"])),
        inference_seconds=float(totals["inference_time"]),
        sram_kib=float(totals["sram_memory_used"]),
        flash_kib=flash_kib,
        dram_kib=dram_kib,
        weights_in_sram=_CONSTANTS_IN_SRAM in log,
        npu_operators=npu_operators,
        cpu_operators=cpu_operators,
        layers=layers,
    )


def check_flags(flags: Sequence[str]) -> None:
    if isinstance(flags, str):
        raise Error(f"Vela's extra flags are a list of words, not one string. Give {flags.split()}.")
    for flag in flags:
        # Vela takes any unambiguous start of a flag's name.
        name = flag.partition("=")[0]
        for refused, why in _REFUSED_FLAGS.items():
            if len(name) > len("--") and refused.startswith(name):
                raise Error(f"The extra Vela flag {flag} {why}. Remove it.")


def _retyped(tflite: bytes, old: str, new: str, names: Sequence[bytes] | None = None) -> tuple[bytes, list[bytes]]:
    """The file with another type for those inputs and outputs that have the old one, and their names."""
    from ai_edge_litert import schema_py_generated as schema

    data, graph = bytearray(tflite), schema.Model.GetRootAs(tflite, 0).Subgraphs(0)
    indices = [*map(graph.Inputs, range(graph.InputsLength())), *map(graph.Outputs, range(graph.OutputsLength()))]
    ports = [port for port in map(graph.Tensors, indices) if port.Type() == getattr(schema.TensorType, old)]
    ports = [port for port in ports if names is None or port.Name() in names]
    for port in ports:
        data[port._tab.Pos + port._tab.Offset(_TYPE_FIELD)] = getattr(schema.TensorType, new)
    return bytes(data), [port.Name() for port in ports]


def require_config(config_file: str | None) -> None:
    folders = getattr(find_spec("ethosu"), "submodule_search_locations", ())
    path = _config_argument(config_file)
    if not any(Path(folder, "config_files", path).is_file() for folder in folders):
        raise Error(f"Vela's configuration file {config_file} does not exist. Check the path.")


def _config_argument(config_file: str | os.PathLike[str] | None) -> str:
    if config_file is None:
        return "Arm/vela.ini"
    # Vela looks for a relative path of two parts, such as board/vela.ini, among its own files only.
    path = Path(config_file).expanduser()
    return str(path.resolve() if path.is_file() else path)


def _outside_sram(totals: dict[str, str], constant_kib: float) -> tuple[float, float]:
    """KiB of (constants, working memory). Vela gives one figure for a memory that holds both."""
    used = sum(float(totals[f"{memory}_memory_used"]) for memory in ("dram", "on_chip_flash", "off_chip_flash"))
    if totals["feature_map_storage_area"] == "SRAM":
        return used, 0.0
    return constant_kib, max(used - constant_kib, 0.0)


def _read_layers(path: Path) -> list[Layer]:
    header, *lines = path.read_text(errors="replace").splitlines() if path.exists() else [""]
    columns = header.split(",")
    # Nothing is quoted, but only the last column, the name, can hold a comma.
    rows = [dict(zip(columns, line.split(",", len(columns) - 1), strict=False)) for line in lines]
    return [
        Layer(row["Name"], row["NNG Operator"], int(row["Op Cycles"]), int(row["Staging Usage"]))
        for row in rows
        if row.get("Target") == "NPU" and "Name" in row
    ]


def _read_npz(data: bytes) -> tuple[int, list[CpuOperator], int]:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return 1, [], arrays["weight_data"].nbytes


def _read_tflite(data: bytes, log: str) -> tuple[int, list[CpuOperator], int]:
    """The count of NPU operators, the CPU operators, and the bytes of the NPU's constants."""
    from ai_edge_litert import schema_py_generated as schema

    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    reasons = {output: " ".join(reason.removeprefix("Reason:").split()) for output, reason in _REFUSAL.findall(log)}
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    npu_operators, cpu_operators, constant_buffers = 0, [], set()
    for graph in model.subgraphs:
        for operator in graph.operators or []:
            code = model.operatorCodes[operator.opcodeIndex]
            if code.customCode == b"ethos-u":
                npu_operators += 1
                constant_buffers.add(graph.tensors[operator.inputs[1]].buffer)
                continue
            output = (graph.tensors[operator.outputs[0]].name or b"").decode(errors="replace")
            name = names[max(code.builtinCode, code.deprecatedBuiltinCode)]
            # The log names the tensor before a fused activation.
            reason = reasons.get(output) or reasons.get(f"{output}_act") or "Vela gave no reason."
            cpu_operators.append(CpuOperator(name, output, reason))
    constants = (model.buffers[index].data for index in constant_buffers)
    return npu_operators, cpu_operators, sum(len(buffer) for buffer in constants if buffer is not None)
