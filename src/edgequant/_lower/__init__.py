"""From the Q/DQ graph to an integer graph whose layout is assigned."""

from collections.abc import Sequence

from torch import fx

from edgequant._errors import Error, suggest
from edgequant._ir import Graph, rewrite, validate
from edgequant._targets import Target

from .integers import compute_in_int32
from .layout import assign_layout
from .rank import reduce_rank
from .rewrites import REWRITES
from .simplify import simplify, tidy_moves
from .translate import translate


def integer_graph(
    module: fx.GraphModule, inputs: Sequence[str], outputs: Sequence[str], target: Target, io: str, layout: str
) -> Graph:
    """The graph that every file of a build is written from, so that all have one interface."""
    graph = simplify(translate(module, inputs, outputs, io))
    validate(graph)
    graph = tidy_moves(assign_layout(graph, free_ports=layout == "auto"))
    graph = tidy_moves(rewrite(graph, compute_in_int32, reduce_rank, *(REWRITES[name] for name in target.rewrites)))
    validate(graph)
    return graph


def check_rewrites(target: Target) -> None:
    for name in target.rewrites:
        if name not in REWRITES:
            raise Error(f"Target {target.name}: rewrites cannot hold {name!r}.{suggest(name, REWRITES)}")
