"""Rewrites after which every node is one TFLite operator, which the kernel that will run it gets right."""

from edgequant._errors import Error
from edgequant._ir import Builder, Graph, Node, Tensor, matches, rewrite
from edgequant._ir.builder import Rule
from edgequant._lower.integers import through
from edgequant._lower.placement import why_on_cpu
from edgequant._lower.rewrites import REWRITES
from edgequant._numerics import QParams
from edgequant._targets import Target

from .clamps import lone_clamp, nameless_clamp
from .functions import fixed_results, function_without_kernel, wide_prelu
from .gathers import gather_without_kernel, reflection
from .integers import without_plain_select, without_unsigned_kernels
from .micro.forms import without_reduced_axis
from .micro.kernels import cpu_of, faster_form, kernels_of, within_limits
from .softmax import sound_softmax
from .wide_products import WIDE_PRODUCTS
from .windows import average_by_regions, crop_after_transposing, explicit_padding, extreme_by_pooling


def legalize(graph: Graph, target: Target) -> Graph:
    windows = explicit_padding, crop_after_transposing, average_by_regions
    wide = wide_prelu, _argmax, _wide_comparison
    fast = WIDE_PRODUCTS if target.sums_in_32_bits else ()
    rules = *windows, *wide, *fast, lone_clamp, nameless_clamp, sound_softmax, fixed_results
    rules += tuple(_for_missing_kernels(target))
    graph, kernels = rewrite(graph, *rules), kernels_of(target)
    if target.npu is None:
        return rewrite(graph, *rules, within_limits(kernels), faster_form(kernels, graph))
    on_cpu = [*_for_missing_kernels(cpu_of(target)), within_limits(kernels)] if target.cpu or target.kernels else []
    return rewrite(graph, *rules, *(_on_cpu_only(rule, target) for rule in on_cpu))


def _for_missing_kernels(target: Target) -> list[Rule]:
    def missing_kernel(builder: Builder, node: Node) -> Tensor | None:
        if "function" in node.attrs:
            return function_without_kernel(builder, node, target)
        if node.kind in ("reduce_max", "reduce_min") and not target.has_kernel(node.kind, node.output.dtype):
            return extreme_by_pooling(builder, node)
        if target.has_kernel("mirror_pad", node.output.dtype) and (mirrored := reflection(builder, node)):
            return mirrored
        is_gathered = node.output.dtype in ("int8", "float32") or target.has_kernel("gather", "int16")
        return gather_without_kernel(builder, node) if node.kind == "gather" and not is_gathered else None

    needed = {
        REWRITES["concat_in_tens"]: "concat_in_tens" in target.rewrites,  # The rules here make joins of their own.
        without_unsigned_kernels: not target.has_kernel("cast", "uint8"),
        without_plain_select: not target.has_kernel("select", "int32"),
    }
    return [missing_kernel, *(rule for rule, is_needed in needed.items() if is_needed)]


def _on_cpu_only(rule: Rule, target: Target) -> Rule:
    def guarded(builder: Builder, node: Node) -> Tensor | None:
        try:
            return rule(builder, node) if target.npu and why_on_cpu(node, target.npu) else None
        except Error:  # With no form for TFLite Micro it may still run in ExecuTorch, so verifying only warns of it.
            return None

    return guarded


@matches("argmax")
def _argmax(builder: Builder, node: Node) -> Tensor | None:
    """There is no 16-bit kernel. But the distance below the maximum is zero in just the same places at 8 bits."""
    x, y = node.inputs[0], node.output
    if y.rank == x.rank > 3 and x.shape[0] > 1 and node.attrs["axes"] == (x.rank - 1,):  # Vela fails on a batch.
        rows = builder.reshape(x, (1, x.size // x.shape[-2] // x.shape[-1], *x.shape[-2:]))
        return builder.reshape(builder.put(node.but(rows, output=y.like((*rows.shape[:3], 1)), axes=(3,))), y.shape, y)
    if y.rank == x.rank:  # The kernel drops the axis.
        return without_reduced_axis(builder, node)
    if x.dtype != "int16":
        return None
    kept = tuple(1 if axis in node.attrs["axes"] else size for axis, size in enumerate(x.shape))
    top = builder.add("reduce_max", [x], x.like(kept), axes=node.attrs["axes"])
    below = builder.convert(builder.add("sub", [x, top], x.like()), QParams.of(x.q.scale, 0, "int8"))
    return builder.put(node.but(below))


@matches("compare")
def _wide_comparison(builder: Builder, node: Node) -> Tensor | None:
    """TFLite Micro's 16-bit kernels give wrong results. Both sides have one scale, so their integers compare alike."""
    if node.inputs[0].dtype != "int16":
        return None
    return through(builder, node, "int16", "int32")
