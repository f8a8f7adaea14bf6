"""One torchao Quantizer, for any target."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

from edgequant._capture import flat_copy
from edgequant._capture.batch_size import free_batch
from edgequant._capture.edits import tidy
from edgequant._capture.mutation import remove_mutation
from edgequant._errors import Error
from edgequant._ops import arguments, source_line
from edgequant._quantize.float_operators import keep_for
from edgequant._quantize.plan import Plan
from edgequant._quantize.planner import make_plan
from edgequant._quantize.selection import modules_of
from edgequant._targets import Target, load_target
from edgequant._transform import canonicalize
from edgequant._transform.folds import has_statistics, layer_before
from edgequant._transform.modes import give_norms_a_layer, plain_norms, to_inference

from . import norms
from .annotation import Annotator
from .dialect import Dialect
from .distributed import ShareBuffers
from .last_steps import Finisher, one_node_a_tensor
from .node_rules import mark
from .observers import is_prepared
from .settings import Settings
from .view import View

KEEP = "edgequant_keep"  # On a node: the user asked that it not be decomposed.
_TRAINING = "edgequant_training"  # On a module that has been made canonical: whether that was for training.


class PlanQuantizer(Settings, Quantizer):
    dialect = Dialect()
    _annotator: Annotator | None = None

    def plan(self, model: fx.GraphModule | ExportedProgram) -> Plan:
        """Each operator's precision and the reason for it. The model, which is not yet prepared, is left as it is."""
        module = flat_copy(exported_module(model)).module
        self.make_canonical(module, training=False)
        return make_plan(module.graph, self.target, self.selection)

    @property
    def target(self) -> Target:
        return self.dialect.adapted(load_target(self.target_name))

    def make_canonical(self, module: fx.GraphModule, *, training: bool) -> None:
        graph, selection = module.graph, self.selection
        selection.require_matches(graph)
        modules = modules_of(graph)
        mark(module, self._rules())
        plain_norms(graph)
        if writes := remove_mutation(graph):
            raise Error(
                f"{writes[0].target} ({source_line(writes[0])}) writes into a view or a stored tensor. "
                "Get the graph from edgequant.trace, and pass any state in and out as an argument."
            )
        if not training:
            to_inference(graph)

        for_the_target = keep_for(self.target, selection)

        def keep(node: fx.Node) -> bool:
            is_asked_for = KEEP in node.meta or selection.choose(node)[0] is None
            return for_the_target(node) or (is_asked_for and not has_statistics(node))

        canonicalize(module, self.target, lambda node: selection.choose(node)[0], training=training, keep=keep)
        if training:
            give_norms_a_layer(graph)
        else:
            to_inference(graph)  # Attention and recurrent layers have dropout inside them.
        selection.require_matches(graph, modules)

        def is_static(node: fx.Node) -> bool:
            precision = selection.choose(node)[0]
            return bool(precision and not precision.dynamic) and KEEP not in node.meta

        if self.dialect.respell(graph, is_static):
            canonicalize(module, training=training, keep=keep)
        free_batch(module)
        one_node_a_tensor(graph)
        tidy(module)
        module.meta[_TRAINING] = training

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        if _TRAINING not in exported_module(model).meta:
            self.make_canonical(model, training=self.trains or _escaped_folding(model.graph))
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        self.transform_for_annotation(model)
        self._let_others_annotate(model)
        view, selection = View.of(model), self.selection
        trained_norms = [node for node in model.graph.nodes if has_statistics(node)]
        plan = make_plan(view.graph, self.target, selection)
        self._annotator = Annotator(view, plan, selection, self.dialect, model.meta[_TRAINING])
        self._annotator.annotate()
        for norm in trained_norms:
            norms.hide(norm)
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """There is nothing left to check: the Plan holds only what the target can do."""

    def prepare_obs_or_fq_callback(self, model: fx.GraphModule, edge_or_node_to_obs_or_fq: dict) -> None:
        annotator, self._annotator = self._annotator, None
        assert annotator, "annotate comes first"
        annotator.tap(edge_or_node_to_obs_or_fq)
        norms.reveal(model.graph)
        annotator.watch_fused_functions(model)
        Finisher(self.target_name, annotator.selection, self.dialect).attach(model)
        if annotator.training:
            model.add_submodule("edgequant_share_buffers", ShareBuffers())
            with model.graph.inserting_before(model.graph.output_node()):
                model.graph.call_module("edgequant_share_buffers")


def exported_module(model: Any) -> fx.GraphModule:
    module = model.module() if isinstance(model, ExportedProgram) else model
    if not isinstance(module, fx.GraphModule) or not all(
        "val" in n.meta for n in module.graph.find_nodes(op="placeholder")
    ):
        raise Error(f"{type(model).__name__} is not an exported graph. Get one with edgequant.trace(model, inputs).")
    if is_prepared(module):
        raise Error("The graph is already prepared. Start again from the exported program.")
    return module


def _escaped_folding(graph: fx.Graph) -> bool:
    """prepare_pt2e folds every such norm before it calls a quantizer, so the caller must be prepare_qat_pt2e."""
    layers = (layer_before(node) for node in graph.nodes if has_statistics(node) and arguments(node)[5])
    return any(layer and layer.axis != -1 for layer in layers)
