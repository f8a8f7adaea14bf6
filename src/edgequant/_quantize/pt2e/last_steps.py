"""The last steps before observers become Q/DQ nodes. They run inside torchao's own convert_pt2e."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from edgequant._capture.edits import substitute
from edgequant._capture.marks import PEAK
from edgequant._quantize.planner import make_plan
from edgequant._quantize.selection import Selection
from edgequant._targets import load_target
from edgequant._torch import allow_removal
from edgequant._transform import canonicalize
from edgequant._transform.folds import has_statistics
from edgequant._transform.modes import to_inference

from . import norms
from .dialect import Dialect
from .observers import Peak, Tap
from .settlement import settle
from .view import View


class Finisher(ObserverBase):
    """The first node of a prepared graph. It does nothing until convert_pt2e, which calls `convert` on an observer."""

    _is_impure = True  # Or torch.fx would remove it as dead code.

    def __init__(self, target: str, selection: Selection, dialect: Dialect) -> None:
        super().__init__(torch.float32)
        self.target, self.selection, self.dialect = target, selection, dialect
        self.register_buffer("nothing", torch.zeros(()), persistent=False)  # An observer must have an operand.

    def attach(self, module: fx.GraphModule) -> None:
        module.add_submodule("edgequant_finisher", self)
        with module.graph.inserting_before(next(iter(module.graph.nodes))):
            module.graph.call_module("edgequant_finisher", (module.graph.get_attr("edgequant_finisher.nothing"),))

    def forward(self, nothing: torch.Tensor) -> None:
        pass

    def calculate_qparams(self) -> Any:
        raise NotImplementedError("It observes nothing.")

    def convert(self, module: fx.GraphModule, own_node: fx.Node) -> None:
        if unseen := uncalibrated(module):
            warnings.warn(unseen, stacklevel=2)
        graph = module.graph
        graph.erase_node(own_node)
        for node in list(graph.nodes):
            if node.op == "call_module" and isinstance(peak := module.get_submodule(node.target), Peak):
                next(iter(node.users)).meta[PEAK] = float(peak.value) or math.inf
                substitute(node, node.args[0])
            elif node.op == "call_module" and node.args:
                node.meta["val"] = node.all_input_nodes[0].meta["val"]
            elif node.op == "call_module":  # Those for training alone.
                allow_removal(module.get_submodule(node.target))
        to_inference(graph)
        for norm in [node for node in graph.nodes if has_statistics(node)]:
            norms.fold(norm)
        canonicalize(module, keep=lambda _: True)  # What was computed from parameters is now constant.
        one_node_a_tensor(graph)
        view = View.of(module)
        settle(
            view, make_plan(view.graph, self.dialect.adapted(load_target(self.target)), self.selection), self.dialect
        )
        _forget_dynamic_specs(graph)


def uncalibrated(module: torch.nn.Module) -> str | None:
    """What to tell someone who converts a model that has seen no data."""
    taps = [tap for tap in module.modules() if isinstance(tap, Tap) and not tap.is_weight]
    if taps and not any(tap.calls.any() for tap in taps):
        return "The prepared model has not been run, so its ranges are unknown. Call it on samples before converting."
    return None


def one_node_a_tensor(graph: fx.Graph) -> None:
    """torchao deletes a stored tensor when one of the nodes that fetch it is folded away, though others remain."""
    first: dict[Any, fx.Node] = {}
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        if first.setdefault(node.target, node) is not node:
            node.replace_all_uses_with(first[node.target])
            graph.erase_node(node)


def _forget_dynamic_specs(graph: fx.Graph) -> None:
    """torchao looks for a dynamic spec's nodes from the operand that was annotated, which may be gone by now."""
    for node in graph.nodes:
        if annotation := node.meta.get(Q_ANNOTATION_KEY):
            static = {
                x: spec for x, spec in annotation.input_qspec_map.items() if not getattr(spec, "is_dynamic", False)
            }
            node.meta[Q_ANNOTATION_KEY] = replace(annotation, input_qspec_map=static)
