import gc
import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def rare_garbage_collection():
    """torch and ExecuTorch hold a million objects, which Python's collector would walk again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def pytest_collection_modifyitems(items):
    if not os.environ.get("EXHAUSTIVE"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
