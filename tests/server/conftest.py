import pytest

from ..engine.adapters import write_adapter
from ..engine.encoders import write_body, write_embedder
from ..engine.tiny import write_model, write_tokenizer
from .process import serving
from .scripted import MARKERS, Script


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(checkpoint):
    """Shared by the modules in the xdist group "server"."""
    with serving(checkpoint) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def offered(tmp_path_factory):
    """The folders of a model of each kind, and of an adapter of the first."""
    folder = tmp_path_factory.mktemp("offered")
    write_tokenizer(write_model(folder / "chat", max_position_embeddings=4096), added=MARKERS)
    write_adapter(folder / "chat", folder / "tuned")
    write_embedder(folder / "embedder", "bert")
    write_body(folder / "reranker", "bert", classifies=True)
    return folder


@pytest.fixture(scope="session")
def _many(offered):
    options = [word for name in ("embedder", "reranker") for word in ("-m", offered / name)]
    options += [word for name in ("chat", "embedder", "reranker") for word in ("--served-model-name", name)]
    options += ["--lora", offered / "tuned", "--speculate", "none", "--api-key", "secret", "--api-key", "other"]
    with serving(offered / "chat", *options, program=("-m", "tests.server.scripted"), SCRIPT=str(offered)) as running:
        running.http.headers["Authorization"] = "Bearer secret"
        running.script = Script(offered)
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def many(_many):
    """A server with all that is `offered`, whose replies a test can script. It is for the xdist group "many"."""
    _many.script.say()
    return _many
