"""From a graph to the bytes of a `.pte`, through ExecuTorch's `exir`."""

import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from edgequant import _ops
from edgequant._capture.edits import tidy
from edgequant._errors import Error, needs_extra
from edgequant._quantize.qdq import operator_of
from edgequant._torch import OpOverload

from .interface import Interface
from .internals import unchecked_config

_MODULE, _LINE = "edgequant_module", "edgequant_line"  # In `meta["custom"]`, which alone survives exir's tracing.


@dataclass(frozen=True)
class Finding:
    """Something for the report to say of one operator."""

    operator: str
    module: str
    reason: str


@dataclass(frozen=True)
class Program:
    """`kernels` are the nodes that no delegate took, and `operators` counts the calls that the file makes."""

    data: bytes
    kernels: tuple[fx.Node, ...]
    operators: dict[str, int]
    registered: frozenset[str]  # The overloads that a runtime must have to load it, beyond its built-in ones.


def module_of(node: fx.Node) -> str:
    return (node.meta.get("custom") or {}).get(_MODULE, _ops.module_of(node))


def write(module: fx.GraphModule, interface: Interface, partitioner: Any = None) -> Program:
    with needs_extra("executorch", "A .pte file"):
        from executorch import exir
    tidy(module)
    for node in module.graph.nodes:
        node.meta["custom"] = {_MODULE: module_of(node), _LINE: _ops.source_line(node)}
    with _exir_at_work():
        exported = torch.export.export(module, interface.examples, dynamic_shapes=interface.dynamic_shapes())
        edge = _to_edge(exir, exported, interface.constant_methods or None, partitioner)
        nodes = edge.exported_program().graph.nodes
        kernels = tuple(node for node in nodes if isinstance(operator_of(node), OpOverload))
        program = edge.to_executorch()
        listed = (each for plan in program.executorch_program.execution_plan for each in plan.operators)
        needed = frozenset(f"{each.name}.{each.overload}" for each in listed if "executorch_prim" not in each.name)
        return Program(bytes(program.buffer), kernels, _calls(program.executorch_program), needed)


def _to_edge(exir: Any, exported: Any, methods: Any, partitioner: Any) -> Any:
    config = partial(unchecked_config, dim_order=False)  # Every tensor is contiguous.
    if partitioner is None:
        return exir.to_edge(exported, methods, config())
    # exir's own way traces three times, to break up just those composites that the delegate refuses. Most often
    # there are none, and once is enough.
    whole, _ = partitioner.ops_to_not_decompose(exported)
    edge = exir.to_edge(exported, methods, config(preserve_ops=whole)).to_backend(partitioner)
    if not any(operator_of(node) in whole for node in edge.exported_program().graph.nodes):
        return edge
    return exir.to_edge_transform_and_lower(exported, None, [partitioner], methods, config())


def _calls(program: Any) -> dict[str, int]:
    plan = next(plan for plan in program.execution_plan if plan.name == "forward")
    calls = (instruction.instr_args for chain in plan.chains for instruction in chain.instructions)
    names = (
        plan.operators[call.op_index].name if hasattr(call, "op_index") else plan.delegates[call.delegate_index].id
        for call in calls
        if hasattr(call, "op_index") or hasattr(call, "delegate_index")
    )
    return dict(Counter(names).most_common())


@contextmanager
def _exir_at_work() -> Iterator[None]:
    """Its warnings are about its own internals, and it raises exceptions of every kind."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise Error(
            f"ExecuTorch cannot write {_culprit(cause)} ({type(cause).__name__}: {str(cause).strip()[:400]}). "
            "If that names an operator, write it with others or move it out of the model."
        ) from error
    finally:
        logging.disable(level)


def _culprit(error: BaseException) -> str:
    """The last of the model's nodes that the failing code had in hand."""
    held = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    marked = [node for node in held if isinstance(node, fx.Node) and (node.meta.get("custom") or {}).get(_LINE)]
    if not marked:
        return "this model"
    return f"{module_of(marked[-1]) or 'forward'} at {marked[-1].meta['custom'][_LINE]}"
