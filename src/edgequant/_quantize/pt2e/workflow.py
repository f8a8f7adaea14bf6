"""trace, prepare and convert: torch.export and torchao's steps, made safe to train through."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from edgequant._capture.edits import mutates, substitute, tidy
from edgequant._capture.mutation import remove_mutation
from edgequant._errors import Error
from edgequant._torch import pytree
from edgequant._transform.folds import fold_norm
from edgequant._transform.modes import mode_position, plain_norms, to_inference

from .last_steps import uncalibrated
from .observers import is_prepared
from .quantizer import KEEP, PlanQuantizer, exported_module

_MODE = "edgequant_mode"


def trace(
    model: nn.Module,
    inputs: tuple[Any, ...],
    is_qat: bool = False,
    strict: bool = False,
    ops_to_keep: Sequence[Any] | None = None,
) -> ExportedProgram:
    """Export a model in eval mode, or for QAT in training mode and with its batch size left open.

    The model keeps its own mode. A quantizer will not decompose the operators in `ops_to_keep`.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"trace takes an nn.Module, not {type(model).__name__}.")
    inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    modes = {module: module.training for module in model.modules()}
    try:
        # A model that is already training keeps its frozen parts frozen.
        for module in modes if not (is_qat and model.training) else ():
            module.training = is_qat
        program = _export(model, inputs, strict, any_batch=is_qat)
        if any(map(mutates, program.graph.nodes)) and _writes_through_views(program):
            # The operators that take the place of such writes are decomposed for fixed sizes.
            program = _export(model, inputs, strict, any_batch=False) if is_qat else program
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                program = program.run_decompositions({})
    finally:
        for module, mode in modes.items():
            module.training = mode
    for node in program.graph.nodes:
        if {node.target, getattr(node.target, "overloadpacket", None)} & set(ops_to_keep or ()):
            node.meta[KEEP] = True
    return program


def _export(model: nn.Module, inputs: tuple, strict: bool, *, any_batch: bool) -> ExportedProgram:
    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)  # One tensor given twice is two inputs.
    batched = [x for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.ndim > 1]
    if any_batch and batched:
        shapes, batch = torch.export.ShapesCollection(), len(batched[0])

        def opened(x: torch.Tensor) -> torch.Tensor:
            if x.shape[:1] == (batch,):
                # A copy, as export marks the tensor. It takes a size of 1 for a constant.
                x = torch.cat([x, x]) if batch == 1 else x.clone()
                shapes[x] = {0: Dim.DYNAMIC}
            return x

        with suppress(Exception):  # The model fixes its batch size, or has a fault that the plain export reports.
            example = pytree.tree_map_only(torch.Tensor, opened, inputs)
            return torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    try:
        return torch.export.export(model, inputs, strict=strict)
    except Exception as error:
        raise Error(
            f"torch.export cannot trace {type(model).__name__}: {str(error).strip().partition(chr(10))[0]}\n"
            "Check the inputs, and that no Python code depends on a tensor's values (if, .item(), .numpy())."
        ) from error


def _writes_through_views(program: ExportedProgram) -> bool:
    graph = exported_module(program).graph
    plain_norms(graph)
    return bool(remove_mutation(graph))


class Mode(nn.Module):
    """Feeds batch norm and dropout their `training` argument, so that `train()` and `eval()` need no graph edits."""

    def forward(self) -> bool:
        return self.training


def prepare(program: ExportedProgram | fx.GraphModule, quantizer: Quantizer, is_qat: bool = False) -> fx.GraphModule:
    """A model to calibrate, or to train if `is_qat` or the quantizer says so. It has its own copy of the weights."""
    if not isinstance(quantizer, Quantizer):
        raise Error(f"prepare takes a quantizer, such as edgequant.NeutronQuantizer(), not {quantizer!r:.80}.")
    module = _copy(exported_module(program))
    if isinstance(quantizer, PlanQuantizer):
        is_qat = is_qat or quantizer.trains
        quantizer.make_canonical(module, training=is_qat)
    elif not is_qat:
        plain_norms(module.graph)
        to_inference(module.graph)
        for node in list(module.graph.nodes):
            fold_norm(node)
        tidy(module)
    prepared = _allow_modes((prepare_qat_pt2e if is_qat else prepare_pt2e)(module, quantizer))
    if is_qat:
        _follow_mode(prepared)
    return prepared.train(is_qat)


def _follow_mode(module: fx.GraphModule) -> None:
    positions = {node: at for node in module.graph.nodes if (at := mode_position(node)) is not None}
    # In a graph that was exported in training mode, what is not training was frozen on purpose.
    switched = {node: at for node, at in positions.items() if node.args[at]} or positions
    if switched:
        module.add_submodule(_MODE, Mode())
        with module.graph.inserting_before(next(iter(positions))):
            mode = module.graph.call_module(_MODE)
        for node, position in switched.items():
            node.update_arg(position, mode)
        module.recompile()


def convert(prepared: fx.GraphModule) -> fx.GraphModule:
    """The Q/DQ graph of a calibrated or trained model, on the CPU. The prepared model can go on being used."""
    if isinstance(prepared, nn.parallel.DistributedDataParallel):
        prepared = prepared.module
    if not isinstance(prepared, fx.GraphModule) or not is_prepared(prepared):
        raise Error(f"convert takes what prepare returned, and this {type(prepared).__name__} is not that.")
    if unseen := uncalibrated(prepared):
        raise Error(unseen)
    module = _copy(prepared).cpu()
    for node in module.graph.find_nodes(op="call_module", target=_MODE):
        for user in list(node.users):
            user.args = tuple(False if argument is node else argument for argument in user.args)
        substitute(node, [])
    return _allow_modes(convert_pt2e(module)).eval()


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch copies its own deprecated tree specs.
        return copy.deepcopy(module)


def _allow_modes(module: fx.GraphModule) -> fx.GraphModule:
    """torchao puts methods that only raise in the place of these."""
    del module.train, module.eval
    return module
