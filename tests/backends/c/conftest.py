import pytest

from edgequant._backends.c.board import board_obstacle


@pytest.fixture
def board():
    if obstacle := board_obstacle("cortex-m55"):
        pytest.skip(obstacle)
