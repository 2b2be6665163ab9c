import shutil

import pytest

from tokenmill import LLM

from .tiny import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(tiny):
    return LLM(tiny)


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny checkpoint, to edit."""
    return shutil.copytree(tiny, tmp_path / "model")
