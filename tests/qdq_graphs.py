"""Making Q/DQ graphs by each route, and reading their structure without regard to names or positions."""

import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import edgequant as eq
from edgequant._capture import capture, constant_value
from edgequant._ops import is_constant
from edgequant._quantize.calibration import Ranges
from edgequant._quantize.float_operators import keep_for
from edgequant._quantize.insertion import insert_qdq
from edgequant._quantize.parameters import round_to_nearest
from edgequant._quantize.planner import make_plan
from edgequant._quantize.qdq import parse
from edgequant._quantize.selection import Selection
from edgequant._targets import Precision
from edgequant._transform import canonicalize

aten = torch.ops.aten


def stock(model, inputs, quantizer, qat=False):
    """As ExecuTorch's users do it."""
    graph = torch.export.export(model.train(qat), inputs).module()
    prepared = (prepare_qat_pt2e if qat else prepare_pt2e)(graph, quantizer)
    prepared(*(x.clone() for x in inputs))
    model.eval()
    return convert_pt2e(prepared)


def ours(model, inputs, quantizer, qat=False):
    prepared = eq.prepare(eq.trace(model, inputs, qat), quantizer, qat)
    prepared(*(x.clone() for x in inputs))
    return eq.convert(prepared)


def as_compiled(model, inputs, target, overrides=None):
    """The Q/DQ graph that eq.compile makes from plain ranges."""
    module, selection = capture(model, inputs, {}).module, Selection.parse(Precision(), overrides)
    canonicalize(module, target, lambda node: selection.choose(node)[0], keep=keep_for(target, selection))
    plan = make_plan(module.graph, target, selection)
    ranges = Ranges(module, plan)
    ranges.observe([x[None] for x in inputs])
    return insert_qdq(module, plan, round_to_nearest(plan, ranges.of))


def operators(graph, *targets):
    """The nodes that compute, or those of them that call one of `targets`."""
    nodes = [node for node in graph.graph.nodes if node.op == "call_function" and not parse(node)]
    return [node for node in nodes if not is_constant(node) and (not targets or node.target in targets)]


def rounding(node):
    """The quantize node that a result goes to, as parsed; None if it goes on in float."""
    found = [qdq for user in node.users if (qdq := parse(user))]
    return found[0] if found else None


def parameters(qdq):
    scale, zero = (
        constant_value(v).tolist() if isinstance(v, torch.fx.Node) else v for v in (qdq.scale, qdq.zero_point)
    )
    return scale, zero, qdq.qmin, qdq.qmax, qdq.dtype


def form(qdq):
    return qdq and (qdq.dtype, qdq.granularity, qdq.qmin, qdq.qmax)


def structure(graph):
    """For each operator: what it is, and how its operands and its result are quantized."""

    def operands(node):
        found = []
        torch.fx.map_arg(node.args, found.append)
        return [form(parse(operand)) for operand in found]

    rows = [(node.target, operands(node), form(rounding(node))) for node in operators(graph)]
    return [*rows, operands(graph.graph.output_node())]


def steps_apart(build, graph, *inputs):
    """The largest difference between a build and its Q/DQ graph, in steps of the output."""
    step = parse(graph.graph.output_node().all_input_nodes[0]).scale
    return round(float((build(*inputs) - graph(*(x.clone() for x in inputs))).abs().max()) / step)
