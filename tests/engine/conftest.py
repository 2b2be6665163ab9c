import functools
import shutil

import pytest

from tokenmill import LLM

from .families import write_family
from .tiny import write_model, write_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(tiny):
    return LLM(tiny)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder of each family's tiny checkpoint."""
    return functools.cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("thinker"))
    write_tokenizer(folder, added=["<think>", "</think>"])
    return folder


@pytest.fixture
def copy_of(checkpoints, tmp_path):
    return lambda family: shutil.copytree(checkpoints(family), tmp_path / "copy")


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny checkpoint, to edit."""
    return shutil.copytree(tiny, tmp_path / "model")
