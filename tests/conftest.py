import gc
from pathlib import Path

import pytest
import torch
from hypothesis import settings

SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where models run, such as cpu or cuda")
    parser.addoption("--rewrite", action="store_true", help="update the manual's printed output")


def pytest_collection_finish():
    """Every collection of garbage would otherwise walk through all the libraries' objects."""
    gc.freeze()


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def shared():
    """The folder of public data and of other programs' output, which is not in the project."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED
