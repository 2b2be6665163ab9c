import functools
import shutil

import pytest

from .families import FAMILIES


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of each family's tiny checkpoint."""
    return functools.cache(lambda family: FAMILIES[family].save(tmp_path_factory.mktemp(family)))


@pytest.fixture
def copy_of(seeing, tmp_path):
    return lambda family: shutil.copytree(seeing(family), tmp_path / "copy")
