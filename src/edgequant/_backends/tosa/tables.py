"""Any elementwise function of a quantized tensor, by TABLE."""

from dataclasses import dataclass

import numpy as np

from edgequant._ir import Node
from edgequant._numerics import lookup_table

from .movers import take
from .program import Program, Value
from .scales import rescale, widen

# An int16 TABLE joins 513 entries by straight lines, and gives its result 7 more bits.
_SEGMENTS, _SEGMENT_BITS = 512, 7
_LOWEST, _INPUTS = -32768, 65536
# At a zoom of 128 every input has an entry. At 256 there is one between, since a line may rise by 32767 at most.
_ZOOMS = [1 << bits for bits in range(9)]
# Beyond this it is cheaper to look up each input in a list of all the results.
_MANY_PIECES = 16


@dataclass(frozen=True)
class Piece:
    """A table for the inputs from `start` up to `stop`, counted from the lowest. Outside them it is flat."""

    start: int
    stop: int
    zoom: int
    entries: np.ndarray


def table(p: Program, node: Node) -> Value:
    (x,) = node.inputs
    inputs = np.arange(-128, 128) if x.dtype == "int8" else np.arange(_LOWEST, _LOWEST + _INPUTS + 1)
    with np.errstate(all="ignore"):
        wanted = lookup_table(node.attrs["function"], x.q, node.output.q, inputs)
    if x.dtype == "int8":
        return p.add("TABLE", [p[x], p.constant(wanted, "int8")])
    pieces = _fit_pieces(np.maximum(wanted, -32767).astype(np.int64))
    if len(pieces) > _MANY_PIECES and "u55" not in p.spec.extensions:  # Ethos-U55 has no GATHER.
        indices = p.binary("SUB", widen(p, x), _LOWEST)
        return p.reshape(take(p, p.constant(wanted[:-1], "int16"), indices, 0), x.shape)
    if len(pieces) == 1:
        return _look_up(p, p[x], pieces[0])
    # Below its own inputs a piece gives its first entry, and above them the next piece's: the sum telescopes.
    wide, parts = widen(p, x), []
    for piece in pieces:
        centred = p.binary("SUB", wide, _LOWEST + piece.start - _LOWEST // piece.zoom)
        index = rescale(p, centred, piece.zoom, "int16", bound=2 * _INPUTS)
        parts.append(p.cast(_look_up(p, index, piece), "int32"))
    total = p.binary("SUB", parts[0], sum(int(piece.entries[0]) for piece in pieces[1:]))
    for part in parts[1:]:
        total = p.binary("ADD", total, part)
    return rescale(p, total, 1.0, "int16", bound=-_LOWEST)


def _look_up(p: Program, index: Value, piece: Piece) -> Value:
    fine = p.add("TABLE", [index, p.constant(piece.entries, "int16")], dtype="int32")
    return rescale(p, fine, 2.0**-_SEGMENT_BITS, "int16", bound=-_LOWEST << _SEGMENT_BITS)


def _fit_pieces(wanted: np.ndarray) -> list[Piece]:
    """Tables that between them give `wanted` within a step: finer ones where it bends sharply or jumps."""
    pieces: list[Piece] = []
    reached = 0
    while reached < _INPUTS:
        pieces.append(max((_fit(wanted, reached, zoom) for zoom in _ZOOMS), key=lambda piece: piece.stop))
        reached = pieces[-1].stop
    return pieces


def _fit(wanted: np.ndarray, start: int, zoom: int) -> Piece:
    """The longest piece from `start` that keeps within a step."""
    spacing = (1 << _SEGMENT_BITS) / zoom
    covered = wanted[start : start + _INPUTS // zoom + 1]
    entries = np.rint(np.interp(np.arange(_SEGMENTS + 1) * spacing, np.arange(len(covered)), covered)).astype(np.int64)
    rises = np.diff(entries)
    segment, fraction = np.divmod(np.arange(len(covered) - 1) * zoom, 1 << _SEGMENT_BITS)
    got = entries[segment] + ((rises[segment] * fraction + (1 << (_SEGMENT_BITS - 1))) >> _SEGMENT_BITS)
    bad = [*segment[np.abs(got - covered[:-1]) > 1][:1], *np.flatnonzero(np.abs(rises) > 32767)[:1]]
    if not bad and start + len(covered) > _INPUTS:
        return Piece(start, _INPUTS, zoom, entries)
    # An index that saturates falls just short of the last entry, so the last segment has to be flat.
    length = min(int(min([*bad, _SEGMENTS - 1]) * spacing), _INPUTS - start)
    last = int(length / spacing)
    entries[last:] = entries[last]
    return Piece(start, start + length, zoom, entries)
