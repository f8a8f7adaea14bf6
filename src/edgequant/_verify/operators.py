"""The links that must hold: the model equals its canonical graph, and the real runtime equals the simulation."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from edgequant._build.calls import Runner
from edgequant._capture import run_stacked
from edgequant._errors import Error
from edgequant._ir import Graph, Node, Tensor, kind_of
from edgequant._numerics import lookup_table
from edgequant._report.report import Check

from .quality import Run, encoded, port_spec, sqnr_db

_CANONICAL_DB = 60.0  # Folding reorders float sums and so is not exact, but is far finer than 8 bits.
_SLACK_STEPS = 2  # The operators that stand for one each round their result.
_TABLE_SEGMENT = 128  # TFLite's 16-bit functions interpolate between table entries this many input steps apart.
_TABLE_STEPS = 64  # And its 16-bit softmax and fixed-point functions are this coarse: a quarter of an 8-bit step.
_STRAY_WEIGHT = 2 / 2**15  # By which each key's exponential may be off, of the best key's.


def check_canonical(module: fx.GraphModule, inputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    outputs = run_stacked(module, [tensor[None] for tensor in inputs])
    for index, (got, exact) in enumerate(zip(outputs[: len(expected)], expected, strict=True)):
        if not exact.isfinite().all() or not exact.is_floating_point():  # Calibration names the cause of a NaN.
            continue
        if got[0].shape != exact.shape or not (
            torch.allclose(got[0], exact.float(), atol=1e-6)
            or sqnr_db(exact.float().numpy(), got[0].numpy()) > _CANONICAL_DB
        ):
            raise Error(
                f"The captured graph does not give the model's own result for output {index}, so no file was made. "
                "If the model draws random numbers or keeps a state between calls, make those inputs. "
                "Otherwise this is a fault in edgequant: please report it with the model."
            )


def check_operators(
    simulation: fx.GraphModule,
    graph: Graph,
    runs: Sequence[Run],
    *,
    file: str,
    runtime: str,
    real: Runner,
    tapped: Callable[[list[Tensor]], Runner],
    legalized: Graph | None = None,
) -> Check:
    """Compare every tensor that the simulation also has, each computed from the runtime's own inputs to it.

    `real` runs the file. `tapped` opens a copy with further outputs, which must agree with the file bit for bit.
    `legalized` is given for a TFLite file, whose kernels for a few operators are known to be coarser.
    """
    ports = [port.tensor for port in (*graph.inputs, *graph.outputs)]
    probed = {node.output.probe.node: node.output for node in graph.nodes if node.output.probe}
    curved = (node.inputs[0] for node in graph.nodes if "function" in node.attrs and node.output.dtype == "int16")
    taps = [tensor for tensor in dict.fromkeys([*probed.values(), *curved]) if tensor not in ports]
    probed |= {tensor.probe.node: tensor for tensor in ports if tensor.probe}
    copy = tapped(taps) if taps else real
    comparison = _Comparison(graph, probed, f"{file} in {runtime}", legalized)
    for run in runs:
        inputs = encoded([port_spec(port, array) for port, array in zip(graph.inputs, run.inputs, strict=True)], run)
        outputs, all_outputs = real(inputs), copy(inputs)
        if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(outputs, all_outputs, strict=False)):
            raise Error(f"{file} gives other results in {runtime} than the copy of it that was checked.")
        comparison.values = dict(zip([*ports, *taps], [*inputs, *all_outputs], strict=True))
        simulated = run_stacked(simulation, [torch.from_numpy(array)[None] for array in run.inputs], comparison)
        comparison.check_outputs([tensor[0].numpy() for tensor in simulated])
    return Check(file, runtime, len({*probed.values(), *ports}), comparison.worst)


class _Comparison:
    """Visits the simulation, and hands it the runtime's value of each tensor to go on with."""

    def __init__(self, graph: Graph, probed: dict[str, Tensor], subject: str, legalized: Graph | None) -> None:
        self.graph, self.probed, self.subject = graph, probed, subject
        self.kernels = legalized.producers() if legalized else {}
        self.producers = graph.producers()
        self.values: dict[Tensor, np.ndarray] = {}
        self.worst = 0

    def __call__(self, node: fx.Node, simulated: torch.Tensor) -> torch.Tensor | None:
        # Equal roundings of one value are one tensor in the file, which is tied to only the first of them.
        twins = (n for x in node.all_input_nodes[:1] for n in x.users if (n.target, n.args) == (node.target, node.args))
        tensor = next((self.probed[n.name] for n in itertools.chain([node], twins) if n.name in self.probed), None)
        if tensor is None or tensor.probe is None:
            return None
        shape, order = tensor.probe.shape, tensor.probe.permutation
        real = np.asarray(self.values[tensor]).reshape([shape[axis] for axis in order])
        expected = simulated.numpy().reshape(shape).transpose(order)
        steps = np.abs(real.astype(np.float64) - expected).reshape(tensor.shape)
        if slack := tensor.probe.slack:
            size = np.abs(expected.astype(np.float64) - tensor.q.zero_point).reshape(tensor.shape)
            self.worst, steps = max(self.worst, int(steps.max())), (steps - _SLACK_STEPS - slack * size).clip(0)
        self._compare(tensor, steps)
        return (
            torch.tensor(np.array(real.transpose(np.argsort(order).tolist())))
            .reshape(simulated.shape)
            .to(simulated.dtype)
        )

    def check_outputs(self, simulated: list[np.ndarray]) -> None:
        """This covers the interface, and whatever runs in float after the last quantized tensor."""
        for port, expected in zip(self.graph.outputs, simulated, strict=True):
            spec, stored = port_spec(port, expected), self.values[port.tensor]
            if port.tensor.qparams:
                self._compare(port.tensor, np.abs(stored.astype(np.float64) - spec.encode(expected)))
                continue
            real = stored.reshape(spec.permuted_shape).transpose(np.argsort(port.permutation).tolist())
            if not (np.allclose(real, expected, atol=1e-5) or sqnr_db(expected, real) > _CANONICAL_DB):
                raise Error(f"{self.subject} disagrees with the simulation at the output {port.name!r}. {_ADVICE}")

    def _compare(self, tensor: Tensor, steps: np.ndarray) -> None:
        self.worst = max(self.worst, int(steps.max()))
        writer = self._last_arithmetic(tensor)
        if steps.max() > bool(tensor.qparams) and (writer is None or (steps > self._allowed(writer, tensor)).any()):
            place = f"{writer.kind} in {writer.origin}" if writer else tensor.name
            raise Error(f"{self.subject} is {int(steps.max())} integer steps from the simulation at {place}. {_ADVICE}")

    def _last_arithmetic(self, tensor: Tensor) -> Node | None:
        node = self.producers.get(tensor)
        while (
            node and kind_of(node.kind).keeps_qparams and node.inputs[0] in self.producers and not node.inputs[0].probe
        ):
            node = self.producers[node.inputs[0]]
        return node

    def _allowed(self, node: Node, tensor: Tensor) -> Any:
        """More than one step, where a kernel is known to round twice or to interpolate."""
        x, y = node.inputs[0], node.output
        if not y.qparams:
            return 0
        steps: Any = 1
        if "function" in node.attrs and not self._is_probed(x):  # The simulation fused it, with no rounding before.
            steps = 2
        kernel = self.kernels.get(y)
        if kernel and ("function" in node.attrs or node.kind == "softmax"):
            if y.dtype == "int16":
                steps = _TABLE_STEPS + (self._interpolation_error(node) if y is tensor else 0)
            if kernel.kind == "convert":  # The kernel writes only its own fixed scale, which may be coarser.
                steps = steps * (1 + np.ceil(kernel.inputs[0].q.scale / y.q.scale))
            if node.kind == "softmax":
                weights = self.values[tensor].astype(np.float64) - y.q.zero_point
                steps = steps + np.floor(weights * _STRAY_WEIGHT * y.shape[-1])
        if kernel and kind_of(node.kind).inner_axes and kernel.kind != node.kind and y.dtype == "int16":
            steps = _TABLE_STEPS  # It is summed in parts.
        return steps

    def _is_probed(self, tensor: Tensor) -> bool:
        node = self.producers.get(tensor)
        moved = node is not None and kind_of(node.kind).rearranges
        return node is None or tensor.probe is not None or (moved and self._is_probed(node.inputs[0]))

    def _interpolation_error(self, node: Node) -> np.ndarray:
        """How far the function moves within one segment of the table, in steps of its result."""
        x = node.inputs[0]
        if "function" not in node.attrs or x not in self.values:
            return np.zeros(x.shape)
        near = [self.values[x].astype(np.int64) + step for step in (-_TABLE_SEGMENT, 0, _TABLE_SEGMENT)]
        return np.ptp(lookup_table(node.attrs["function"], x.q, node.output.q, np.stack(near)).astype(np.int64), 0)


_ADVICE = (
    "No build was made. Give that module another precision with overrides=, and please report this with the model."
)
