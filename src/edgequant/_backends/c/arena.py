"""Where everything lies in the arena."""

import random
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from edgequant._ir import Graph, Tensor

from .layer import round_up
from .schedule import Stage, homes_of, row_bytes

_ALIGNMENT = 16
_OVERREAD = 32  # A kernel may load up to 16 more inputs than there are, and ignore them.
_SEARCH_STEPS = 400_000  # Of comparing two buffers. It bounds the time that a search takes, to under a second.


@dataclass(frozen=True)
class Arena:
    """`offsets` has each tensor's, and each stage's for its scratch memory."""

    offsets: Mapping[Hashable, int]
    size: int
    in_use: Mapping[Stage, int]  # The bytes that each stage's buffers cover.


@dataclass
class _Buffer:
    key: Hashable
    size: int
    first: int
    last: int


# For each buffer, the others that live with it: (other, how far above this it must start, or how far below).
_Conflicts = list[list[tuple[int, int, int]]]


def plan_arena(graph: Graph, stages: Sequence[Stage]) -> Arena:
    homes = homes_of(graph)
    lives = _buffers(graph, stages, homes)
    homes |= _keep_states(graph, stages, homes, lives)
    buffers = list(lives.values())
    places = _search(buffers, _conflicts(buffers, stages, homes))
    offsets = {buffer.key: place for buffer, place in zip(buffers, places, strict=True)}
    spans = sorted(
        (place, place + buffer.size, buffer.first, buffer.last) for buffer, place in zip(buffers, places, strict=True)
    )
    in_use = {
        stage: _covered([span[:2] for span in spans if span[2] <= at <= span[3]]) for at, stage in enumerate(stages)
    }
    offsets |= {tensor: offsets[home] for tensor, home in homes.items()}
    return Arena(offsets, max((span[1] for span in spans), default=0) + _OVERREAD, in_use)


def _covered(spans: Sequence[tuple[int, ...]]) -> int:
    total = reached = 0
    for start, end in spans:
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def _buffers(graph: Graph, stages: Sequence[Stage], homes: Mapping[Tensor, Tensor]) -> dict[Hashable, _Buffer]:
    buffers: dict[Hashable, _Buffer] = {}

    def add(key: Hashable, size: int, at: int) -> None:
        buffers[key] = _Buffer(key, round_up(size, _ALIGNMENT), at, at)

    for port in graph.inputs:
        add(port.tensor, port.tensor.nbytes, -1)
    for at, stage in enumerate(stages):
        for x in stage.inputs:
            buffers[homes.get(x, x)].last = at
        for x, held in stage.rings.items():
            add(x, held * row_bytes(x), at)
        if stage.scratch_bytes:
            add(stage, stage.scratch_bytes, at)
        add(stage.output, stage.output.nbytes, at)
    for port in graph.outputs:
        buffers[homes.get(port.tensor, port.tensor)].last = len(stages)
    return buffers


def _keep_states(
    graph: Graph, stages: Sequence[Stage], homes: Mapping[Tensor, Tensor], buffers: dict[Hashable, _Buffer]
) -> dict[Tensor, Tensor]:
    """Give each state's input its bytes for the whole call, and write the next value there if they are free by then.

    Returns the tensors that so get a new home.
    """
    moved: dict[Tensor, Tensor] = {}
    for port in (port for port in graph.outputs if port.feeds is not None):
        state, result = graph.inputs[port.feeds or 0].tensor, homes.get(port.tensor, port.tensor)
        old, new = buffers[state], buffers.get(result)
        if new and new.first >= max(old.last, 0):
            stage = stages[new.first]
            if all(stage.leads.get(x, 1) <= 0 for x in stage.inputs if homes.get(x, x) is state):
                del buffers[result]
                moved |= {x: state for x in (result, *homes) if homes.get(x, x) is result}
        old.last = len(stages)
    return moved


def _conflicts(buffers: Sequence[_Buffer], stages: Sequence[Stage], homes: Mapping[Tensor, Tensor]) -> _Conflicts:
    conflicts: _Conflicts = [[] for _ in buffers]
    for early, old in enumerate(buffers):
        for late, new in enumerate(buffers[early + 1 :], early + 1):
            if new.first > old.last:
                break
            below = new.size
            if new.first == old.last >= 0 and new.key is (stage := stages[new.first]).output:
                # The stage may read the same bytes in two shapes, and each must allow the overlap.
                leads = [stage.leads.get(x, below) for x in stage.inputs if homes.get(x, x) is old.key]
                below = min(below, round_up(max(leads, default=below), _ALIGNMENT))
            conflicts[late].append((early, below, old.size))
            conflicts[early].append((late, old.size, below))
    return conflicts


def _search(buffers: Sequence[_Buffer], conflicts: _Conflicts) -> list[int]:
    """Each buffer in turn takes the lowest place that is free. Some order gives the best plan: climb towards it."""

    def tried(order: list[int]) -> tuple[int, list[int], list[int]]:
        places = _lowest_places(order, conflicts)
        return (
            max((place + buffer.size for place, buffer in zip(places, buffers, strict=True)), default=0),
            order,
            places,
        )

    indices, chance = list(range(len(buffers))), random.Random(0)
    # Late results go low, since each may start only below the input that it overlaps.
    latest_first = indices[::-1]
    starts = (lambda i: -buffers[i].size), (lambda i: buffers[i].first == buffers[i].last), (lambda i: buffers[i].first)
    best = min(tried(sorted(latest_first, key=key)) for key in starts)
    steps = len(buffers) + sum(map(len, conflicts))
    for _ in range(min(_SEARCH_STEPS // max(steps, 1), len(buffers) ** 2)):
        size, order, places = best[0], list(best[1]), best[2]
        moved = chance.choice([i for i in indices if places[i] + buffers[i].size == size])
        while conflicts[moved] and chance.random() < 0.75:
            moved = chance.choice(conflicts[moved])[0]
        order.remove(moved)
        order.insert(chance.choice([0, len(order), chance.randint(0, len(order))]), moved)
        best = min(tried(order), best, key=lambda plan: plan[0])
    return best[2]


def _lowest_places(order: Sequence[int], conflicts: _Conflicts) -> list[int]:
    places = [-1] * len(order)
    for index in order:
        place = 0
        taken = (
            (places[other] - above, places[other] + below)
            for other, above, below in conflicts[index]
            if places[other] >= 0
        )
        for start, end in sorted(taken):
            if start < place < end:
                place = end
        places[index] = place
    return places
