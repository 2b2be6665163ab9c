import os

import pytest
import torch
from hypothesis import settings

from tokenmill import runtime

from .kernels.lowerings import NATIVE, PORTABLE

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is imported

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_configure(config):
    os.environ.setdefault(
        "OMP_WAIT_POLICY", "PASSIVE"
    )  # for the workers, whose idle threads would spin on each other's cores
    if "TOKENMILL_CACHE" not in os.environ and hasattr(config, "cache"):
        os.environ["TOKENMILL_CACHE"] = str(config.cache.mkdir("kernels"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[NATIVE, PORTABLE], ids=["native", "portable"])
def lowering(request):
    with runtime.configured(target=request.param):
        yield request.param
