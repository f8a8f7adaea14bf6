import itertools
import random

import pytest

from edgequant._data.draws import Reservoir, one_in


@pytest.mark.parametrize(("size", "count"), [(1, 512), (3, 84), (20, 20), (999, 2)])
def test_a_reservoir_is_bounded_and_drawn_from_all_of_the_data(size, count):
    reservoir = Reservoir(512, 84, 400 if size > 1 else 2000, random.Random(0))
    for number in range(6000):
        reservoir.offer(number, size)
    kept = reservoir.items()
    assert len(kept) == count and (count == 2 or (min(kept) < 3000 < max(kept) and kept != sorted(kept)))


def test_one_of_each_stretch_is_picked_with_no_period():
    picks = [index for index, pick in enumerate(itertools.islice(one_in(7, random.Random(0)), 700)) if pick]
    assert [index // 7 for index in picks] == list(range(100)) and len({index % 7 for index in picks}) == 7
