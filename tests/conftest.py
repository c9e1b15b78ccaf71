import logging
import os
from pathlib import Path

import hypothesis
import pytest
import torch

# Compiled graphs are kept with the checkout, so that a second run of the tests is quick.
os.environ.setdefault("GRAFTRL_CACHE", str(Path(__file__).parent.parent / ".pytest_cache" / "graftrl"))
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def notices(caplog):
    """Call it for the lines that graftrl has told the user."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "graftrl" and r.levelno >= logging.WARNING]
