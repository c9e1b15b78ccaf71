import runpy
import types
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def example():
    """The subsampling example, whose simulated recommender has known true values."""
    path = Path(__file__).parents[3] / "examples" / "negative_subsampling.py"
    return types.SimpleNamespace(path=path, **runpy.run_path(str(path)))
