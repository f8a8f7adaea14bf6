"""The passes that make a graph canonical, in their order."""

from collections.abc import Callable

from torch import fx

from edgequant._capture.decompositions import FORMS, Rule, decomposition_of, mark_states
from edgequant._capture.edits import rewrite, tidy
from edgequant._capture.mutation import remove_mutation
from edgequant._capture.spelling import decompose, fold_constant, inline_regions, is_quantization, take_part
from edgequant._errors import Error, suggest
from edgequant._targets import Precision, Target

from .attention import soften_masks, widen_attention
from .folds import fold_affine, fold_norm
from .inputs import fold_normalization
from .powers import take_roots
from .steps import widen_steps

PrecisionOf = Callable[[fx.Node], Precision | None]


def canonicalize(
    module: fx.GraphModule,
    target: Target | None = None,
    precision_of: PrecisionOf = lambda _: Precision(),
    *,
    training: bool = False,
    keep: Callable[[fx.Node], bool] = lambda _: False,
    override_of: Callable[[fx.Node], object] | None = None,
) -> None:
    """Rewrite a graph in place, without changing what it computes.

    Without a target, as for a graph that is already quantized, operators are only respelled: nothing is merged.
    In `training`, parameters stay live, and batch norm and dropout stay. Nodes to `keep` are not decomposed.
    With `override_of`, the graph's inputs are the file's, so their normalization is folded, and front ends found.
    """

    def respell(node: fx.Node) -> list[fx.Node]:
        if is_quantization(node) or fold_constant(node, training) or take_part(node) or keep(node):
            return []
        if target and not training and fold_norm(node):
            return []
        rule = _preferred_form(node, target, precision_of(node)) or decomposition_of(node, training)
        return decompose(node, rule) if rule else []

    if target:
        _check_forms(target)
    remove_mutation(module.graph)
    inline_regions(module)
    mark_states(module.graph)
    rewrite(module.graph, respell)
    tidy(module)
    if target and override_of and take_roots(module.graph, rewrites=target.quantizes is None):
        rewrite(module.graph, respell)
        tidy(module)
    if target:
        soften_masks(module.graph, keep)
        widen_attention(module.graph)
        if override_of:
            fold_normalization(module.graph, precision_of, override_of)
            widen_steps(module.graph)
        fold_affine(module.graph, precision_of, training)
        tidy(module)


def _check_forms(target: Target) -> None:
    known = [name + dtype for name in FORMS for dtype in ("", ":int8", ":int16")]
    for entry in target.decompose:
        if entry not in known:
            advice = suggest(entry, known) or f" It takes {', '.join(FORMS)}, each with :int8 or :int16 if need be."
            raise Error(f"Target {target.name}: decompose cannot hold {entry!r}.{advice}")


def _preferred_form(node: fx.Node, target: Target | None, precision: Precision | None) -> Rule | None:
    if target is None or precision is None or precision.dynamic:
        return None
    for entry in target.decompose:
        name, _, dtype = entry.partition(":")
        if dtype in ("", f"int{precision.activation_bits}") and FORMS[name].applies(node):
            return FORMS[name]
    return None
