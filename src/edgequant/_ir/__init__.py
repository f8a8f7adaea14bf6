"""The integer graph: what every file is written from. It knows neither torch nor any file format."""

from .builder import Builder, matches, rewrite
from .graph import Graph, Node, Origin, Port, Probe, Tensor
from .kinds import kind_of, validate
