"""From the integer graph to the bytes of a .tosa file."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from edgequant._ir import Graph, Node, Port, Tensor
from edgequant._targets.tosa_spec import TosaSpecification

from . import arithmetic, movers, windows
from .float_functions import float_function
from .legalize import legalize
from .program import Program, Value
from .serialize import serialize
from .softmax import softmax
from .tables import table

# Legalization has turned linear into conv.
WRITERS: dict[str, Callable[[Program, Node], Value]] = {
    "conv": windows.conv,
    "conv_transpose": windows.conv,
    "matmul": windows.matmul,
    "avg_pool": windows.pool,
    "max_pool": windows.pool,
    "resize": windows.resize,
    "softmax": softmax,
    "add": arithmetic.add_or_sub,
    "sub": arithmetic.add_or_sub,
    "mul": arithmetic.mul,
    "quotient": arithmetic.quotient,
    "maximum": arithmetic.maximum_or_minimum,
    "minimum": arithmetic.maximum_or_minimum,
    "prelu": arithmetic.prelu,
    "clamp": arithmetic.convert_or_clamp,
    "convert": arithmetic.convert_or_clamp,
    "mean": arithmetic.sum_or_mean,
    "sum": arithmetic.sum_or_mean,
    "reduce_max": arithmetic.reduce_extreme,
    "reduce_min": arithmetic.reduce_extreme,
    "argmax": arithmetic.argmax,
    "compare": arithmetic.compare,
    "logical_and": arithmetic.logical,
    "logical_or": arithmetic.logical,
    "logical_not": arithmetic.logical,
    "select": arithmetic.select,
    "cast": arithmetic.cast,
    "reshape": movers.reshape,
    "transpose": movers.transpose,
    "concat": movers.concat,
    "slice": movers.slice_,
    "pad": movers.pad,
    "broadcast": movers.broadcast,
    "reverse": movers.reverse,
    "gather": movers.gather,
}


def write(graph: Graph, spec: TosaSpecification, taps: Sequence[Tensor] = ()) -> bytes:
    """`graph` has its layout assigned. `taps` are tensors of it that become further outputs, after its own."""
    tapped = tuple(Port(tap.name, tap, tap.shape, tuple(range(tap.rank))) for tap in taps)
    graph = legalize(replace(graph, outputs=graph.outputs + tapped), gathers="u55" not in spec.extensions)
    p = Program(spec)
    for port in graph.inputs:
        p.name, p.subject = port.name, f"the input {port.name}"
        p.values[port.tensor] = p.value(port.tensor.shape, port.tensor.dtype)
    for node in graph.nodes:
        p.name, p.subject, p.origin = node.output.name, node.kind, node.origin
        result = p.values[node.output] = WRITERS.get(node.kind, _function)(p, node)
        assert (result.shape, result.dtype) == (node.output.shape, node.output.dtype), f"{node} was written as {result}"

    inputs = [(port.name, p[port.tensor]) for port in graph.inputs]
    outputs, taken = [], {value for _, value in inputs}
    for port in graph.outputs:
        p.name, p.subject, value = port.name, f"the output {port.name}", p[port.tensor]
        # Each output needs a tensor of its own, which an operator writes.
        if value in taken or value.data is not None:
            value = p.add("IDENTITY", [value])
        taken.add(value)
        outputs.append((port.name, value))
    return serialize(p, inputs, outputs)


def _function(p: Program, node: Node) -> Value:
    (x,) = node.inputs
    if x.dtype == "float32":
        return float_function(p, node)
    if not x.qparams:
        raise p.refuse(f"it has no form for plain {x.dtype}", "Apply it to a float tensor.")
    return table(p, node)
