import gc

import pytest


@pytest.fixture(scope="session", autouse=True)
def rare_garbage_collection():
    """torch and ExecuTorch hold a million objects, which Python's collector would walk again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
