import gc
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


# The files of each of these folders launch the same kernel variants.
_FOLDERS_FOR_ONE_WORKER = {"ops", "gpu", "compat"}


def pytest_configure(config):
    # The idle threads of the workers would spin on each other's cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imports and compilers make millions of objects that live on, and each full collection walks them all.
    gc.set_threshold(20_000)
    if "TOKENMILL_CACHE" not in os.environ and hasattr(config, "cache"):
        os.environ["TOKENMILL_CACHE"] = str(config.cache.mkdir("kernels"))


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Gives each file, or folder of related files, to one worker.

    Two workers that take turns through a file compile the same variants at the same time, and both set up its
    fixtures. The exhaustive grid is too large for one worker, so its tests go to whichever is free.
    """
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        if not (item.get_closest_marker("xdist_group") or item.get_closest_marker("exhaustive")):
            folder = item.path.parent.name
            group = folder if folder in _FOLDERS_FOR_ONE_WORKER else f"{folder}.{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()  # so that a test's own `gc.collect()` does not walk torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[NATIVE, PORTABLE], ids=["native", "portable"])
def lowering(request):
    with runtime.configured(target=request.param):
        yield request.param
