"""A graph as one C file."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np

from edgequant._backends.firmware import render
from edgequant._build.manifest import PortSpec, StatePair
from edgequant._ir import Graph, Tensor

from .arena import Arena, plan_arena
from .arena_image import CModel
from .kernel_set import KernelSet
from .layer import NAME, TEMPLATES, Layer, c_float, c_type, code
from .legalize import legalize
from .schedule import Stage, homes_of, row_bytes, schedule

_LINE_WIDTH = 118
_FUNCTION_BYTES, _CALL_BYTES = 1000, 40  # Of code: generous for Thumb-2.


@dataclass(frozen=True)
class Program:
    """`layers` are numbered as the file's trace macro numbers them."""

    name: str
    graph: Graph
    stages: tuple[Stage, ...]
    arena: Arena
    text: str
    constant_bytes: int
    estimated_bytes: int  # With an allowance for the code, for when there is no compiler to ask.

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages for layer in stage.layers]

    def model(
        self,
        inputs: Sequence[PortSpec],
        outputs: Sequence[PortSpec],
        state: Mapping[StatePair, bytes] | None = None,
        vectors: Iterable[str] = (),
    ) -> CModel:
        """With its header, which also declares the `vectors` of a test."""
        fields = {"graph": self.graph, "arena": self.arena, "inputs": inputs, "outputs": outputs, "vectors": vectors}
        return CModel(
            self.text.encode(), render("c/templates/model.h.j2", self.name, state=state or {}, **fields), outputs
        )

    def values(self, inputs: Sequence[np.ndarray], trace: Mapping[int, bytearray]) -> dict[Tensor, np.ndarray]:
        """Every tensor of one call."""
        values = {port.tensor: array for port, array in zip(self.graph.inputs, inputs, strict=True)}
        for number, layer in enumerate(self.layers):
            y = layer.node.output
            values[y] = np.frombuffer(trace[number], y.dtype).reshape(y.shape)
        return values | {x: values[home].reshape(x.shape) for x, home in homes_of(self.graph).items()}


@dataclass(frozen=True)
class _Call:
    """A layer's function, called once or for each row."""

    number: int
    layer: Layer
    function: str
    arguments: list[str]
    result_bytes: int


def write_program(graph: Graph, kernels: KernelSet, name: str) -> Program:
    graph = legalize(graph)
    stages = schedule(graph, kernels)
    writer = _Writer(plan_arena(graph, stages))
    calls = [[writer.call(stage, layer) for layer in stage.layers] for stage in stages]
    used = dict.fromkeys(kernel for stage in stages for layer in stage.layers for kernel in layer.kernels)
    text = TEMPLATES.get_template("model.c.j2").render(
        name=name,
        kernels=kernels.name,
        used=list(used),
        source=_kernel_source,
        comment=_comment,
        functions=[text.replace(NAME, function) for text, function in writer.functions.items()],
        constants=[(label, about, array, _numbers(array)) for label, about, array in writer.constants.values()],
        stages=calls,
    )
    constants = sum(array.nbytes for _, _, array in writer.constants.values())
    estimate = constants + _FUNCTION_BYTES * (len(writer.functions) + 1) + _CALL_BYTES * sum(map(len, calls))
    return Program(name, graph, tuple(stages), writer.arena, text, constants, estimate)


class _Writer:
    """Names each distinct function and constant once."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.functions: dict[str, str] = {}
        self.constants: dict[tuple[str, bytes], tuple[str, str, np.ndarray]] = {}
        self._counts: Counter[str] = Counter()
        self._calls = 0

    def call(self, stage: Stage, layer: Layer) -> _Call:
        y, by_rows = layer.node.output, len(stage.layers) > 1
        row = f"row_{self._calls}" if by_rows else None
        parameters = {f"{c_type(y.dtype)} *y": self._place(stage, y, row)}
        for label, operand in layer.operands.items():
            data = operand.data if isinstance(operand, Tensor) else operand
            place = (
                self._place(stage, operand, None if layer.rows else row)
                if data is None
                else self._constant(layer, label, data)
            )
            parameters[f"const {c_type(operand.dtype)} *{label}"] = place
        if layer.scratch_bytes:
            parameters["int8_t *scratch"] = f"AT(int8_t, {self.arena.offsets[stage]})"
        if row and layer.rows:
            parameters["int32_t row"] = row
        text = code("statements", "function", layer, list(parameters))
        if text not in self.functions:
            self.functions[text] = self._fresh(layer.node.kind)
        self._calls += 1
        size = row_bytes(y) if by_rows else y.nbytes
        return _Call(self._calls - 1, layer, self.functions[text], list(parameters.values()), size)

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def _place(self, stage: Stage, tensor: Any, row: str | None) -> str:
        offset = str(self.arena.offsets[tensor])
        if row and (held := stage.rings.get(tensor, tensor.shape[1])) > 1:
            offset += f" + {row}{f' % {held}' * (held < tensor.shape[1])} * {row_bytes(tensor)}"
        return f"AT({c_type(tensor.dtype)}, {offset})"

    def _constant(self, layer: Layer, label: str, array: np.ndarray) -> str:
        key = str(array.dtype), array.tobytes()
        if key not in self.constants:
            stem = "constant" if isinstance(layer.operands[label], Tensor) else label
            self.constants[key] = self._fresh(stem), _comment(layer), array
        return self.constants[key][0]


def _kernel_source(path: str) -> str:
    """The text of a file in kernels/, or none if that set has no such file."""
    file = files(__package__) / "kernels" / f"{path}.c"
    return file.read_text().rstrip() if file.is_file() else ""


def _comment(layer: Layer) -> str:
    """A module's name is the user's text, and must not end the comment or form a trigraph."""
    node = layer.node
    module = re.sub(r"[^\w.,:+\- \[\]]", "_", node.origin.module or node.origin.node, flags=re.ASCII)
    return f"{module}{': ' * bool(module)}{node.kind} to {list(node.output.shape)}"


def _numbers(array: np.ndarray) -> str:
    spell: Any = {"uint32": "0x{:08x}".format, "float32": c_float}.get(str(array.dtype), "{:d}".format)
    words = [*map(spell, array.ravel().tolist())] or ["0"]
    count = _LINE_WIDTH // (max(map(len, words)) + 1)
    return ",\n  ".join(",".join(words[at : at + count]) for at in range(0, len(words), count))
