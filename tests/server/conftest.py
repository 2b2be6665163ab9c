import pytest

from ..engine.tiny import write_model
from .process import serving


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(checkpoint):
    """Shared by the modules in the xdist group "server"."""
    with serving(checkpoint) as running:
        yield running
        assert "Traceback" not in running.log
