"""Which runs are fitted on, which judge a fit, and which are held out for the report."""

import itertools
import random
from collections.abc import Iterator

import torch

from edgequant._data.draws import one_in
from edgequant._data.samples import Runs

FEWEST_SAMPLES = 16  # Of fewer, none can be spared from the ranges.
FITTED, VALIDATION, HELD_OUT = range(3)
_ONE_HELD_OUT_IN, _ONE_TO_VALIDATE_IN = 7, 10

Cast = Iterator[
    tuple[Runs, list[int], list[int]]
]  # Chunks with their held-out runs last, and each run's place and role.


def draw_roles(rng: random.Random, *, can_spare: bool) -> Iterator[int]:
    # Generators of their own, so that a run's role does not depend on the size of the chunks.
    holds_out, validates = (one_in(n, random.Random(rng.random())) for n in (_ONE_HELD_OUT_IN, _ONE_TO_VALIDATE_IN))
    return (HELD_OUT if pick and can_spare else int(next(validates)) for pick in holds_out)


def with_roles(chunks: Iterator[Runs], fewest_runs: int, rng: random.Random) -> Cast:
    first: list[Runs] = []
    while (count := sum(len(chunk[0]) for chunk in first)) < fewest_runs and (chunk := next(chunks, None)):
        first.append(chunk)
    roles, start = draw_roles(rng, can_spare=count >= fewest_runs), 0
    for chunk in itertools.chain(first, chunks):
        mine = list(itertools.islice(roles, len(chunk[0])))
        order = sorted(range(len(mine)), key=lambda index: mine[index] == HELD_OUT)
        moved = chunk if order == sorted(order) else tuple(tensor[torch.tensor(order)] for tensor in chunk)
        yield moved, [start + index for index in order], [mine[index] for index in order]
        start += len(mine)
