"""The integer graph: what every file is written from. It knows neither torch nor any file format."""

from .builder import Builder, rewrite
from .graph import Graph, Node, Origin, Port, Probe, Tensor
from .kinds import validate

__all__ = ["Builder", "Graph", "Node", "Origin", "Port", "Probe", "Tensor", "rewrite", "validate"]
