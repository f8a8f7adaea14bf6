"""What is measured of a file. Each function gives some columns of a table's row."""

import csv
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.runners import Runner
from benchmarks.workloads import Workload

NPU = "ethos-u55-128"
VELA_FLAGS = (
    f"--accelerator-config {NPU} --config Arm/vela.ini --system-config Ethos_U55_High_End_Embedded"
    " --memory-mode Shared_Sram"
)
LATENCY_ROUNDS = 200


def accuracy(workload: Workload, outputs: torch.Tensor) -> dict:
    """`outputs`, for the first so many evaluation inputs, against the float model's and against the labels."""
    exact, labels = workload.float_outputs[: len(outputs)].double(), workload.evaluation.labels
    columns = {
        "SQNR dB": float(10 * torch.log10(exact.square().sum() / (exact - outputs).square().sum())),
        "Agreement %": _percent_equal(outputs.argmax(1), exact.argmax(1)),
    }
    if labels is not None:
        columns["Top-1 %"] = _percent_equal(outputs.argmax(1), labels[: len(outputs)])
        columns["Float top-1 %"] = _percent_equal(exact.argmax(1), labels[: len(outputs)])
    return columns


def _percent_equal(a: torch.Tensor, b: torch.Tensor) -> float:
    return 100 * float((a == b).double().mean())


def latencies(runners: dict[str, Runner], *inputs: torch.Tensor, rounds: int = LATENCY_ROUNDS) -> dict[str, dict]:
    """Each runner's median time. They take turns, in alternating order, so that noise falls on all alike."""
    turns = [(runner.invoke, runner.encode(*inputs), []) for runner in runners.values()]
    for count in range(rounds):
        for invoke, arrays, seconds in turns[:: 1 if count % 2 else -1]:
            start = time.perf_counter()
            invoke(arrays)
            seconds.append(time.perf_counter() - start)
    return {name: {"Latency µs": round(1e6 * median(turn[-1]))} for name, turn in zip(runners, turns, strict=True)}


def tflite_contents(path: Path) -> dict:
    graph = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0]
    floats = (schema.TensorType.FLOAT32, schema.TensorType.FLOAT16)
    engine = Interpreter(str(path))
    engine.allocate_tensors()
    # LiteRT lists the file's operators and, after them, one DELEGATE for each partition that it made.
    nodes = engine._get_ops_details()
    operators, partitions = nodes[: len(graph.operators)], nodes[len(graph.operators) :]
    left = Counter(operator["op_name"] for operator in _outside(partitions, operators))
    return {
        "File KiB": path.stat().st_size / 1024,
        "Float tensors": sum(tensor.type in floats for tensor in graph.tensors),
        "16-bit tensors": sum(tensor.type == schema.TensorType.INT16 for tensor in graph.tensors),
        "TRANSPOSE": sum(operator["op_name"] == "TRANSPOSE" for operator in operators),
        "XNNPACK partitions": len(partitions),
        "Not delegated": _listed(left),
    }


def _outside(partitions: list[dict], operators: list[dict]) -> list[dict]:
    """The operators that lie between no partition's inputs and its outputs."""
    inside = set()
    for partition in partitions:
        needed, given = set(partition["outputs"]), set(partition["inputs"])
        for operator in reversed(operators):
            if needed.intersection(operator["outputs"]):
                inside.add(operator["index"])
                needed |= set(operator["inputs"]) - given
    return [operator for operator in operators if operator["index"] not in inside]


def pte_contents(path: Path) -> dict:
    from executorch.exir._serialize._program import deserialize_pte_binary
    from executorch.exir.schema import KernelCall

    plans = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    plan = next(plan for plan in plans if plan.name == "forward")
    calls = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
    kernels = Counter(plan.operators[call.op_index].name for call in calls if isinstance(call, KernelCall))
    return {"File KiB": path.stat().st_size / 1024, "Delegates": len(plan.delegates), "CPU operators": _listed(kernels)}


def _listed(counts: Counter) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def vela(path: Path) -> dict:
    """Vela's estimates for a plain TFLite file on the NPU."""
    with TemporaryDirectory() as folder:
        _python("-m", "ethosu.vela", str(path), *VELA_FLAGS.split(), "--output-dir", folder)
        return vela_summary(Path(folder))


def vela_summary(folder: Path) -> dict:
    [path] = folder.rglob("*_summary_*.csv")
    [summary] = csv.DictReader(path.read_text().splitlines())
    return {
        "Cycles": round(float(summary["cycles_total"])),
        "Flash KiB": float(summary["off_chip_flash_memory_used"]),
        "SRAM KiB": float(summary["sram_memory_used"]),
    }


def micro_arena(path: Path) -> dict:
    # TFLite Micro only prints this figure, and from C++, so it is read from another process.
    program = (
        "import sys; from tflite_micro import runtime;"
        "runtime.Interpreter.from_file(sys.argv[1], arena_size=64 << 20).print_allocations()"
    )
    [size] = re.findall(r"Arena allocation total (\d+)", _python("-c", program, str(path)))
    return {"Arena bytes": int(size)}


def _python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} failed:\n{done.stdout[-2000:]}")
    return done.stdout
