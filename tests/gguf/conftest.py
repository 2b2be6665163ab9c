import pytest

from .convert import convert, tiny_model


@pytest.fixture(scope="session")
def llama():
    return tiny_model("llama", head_dim=32)


@pytest.fixture
def contents(llama):
    return convert(llama)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"
