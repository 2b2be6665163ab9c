"""Files that llama.cpp's own converter wrote, against the checkpoints that it was given."""

import pytest
import torch

from tokenmill import LLM
from tokenmill.checkpoints.gguf import preview
from tokenmill.checkpoints.gguf.tensors import GgufTensors
from tokenmill.checkpoints.gguf.transforms import as_floats
from tokenmill.checkpoints.storage import WeightFile
from tokenmill.formats.input_transform import transform_of
from tokenmill.models import family_of

from ..engine.tiny import VOCABULARY, random_ids, scores
from .twins import TWINS, fixture_of, unpack

IDS = random_ids(70)
_LARGEST_FIXTURE = 64_000


def as_exact_floats(matrix):
    """Dequantises a matrix, and moves its columns if it expects its inputs in another order."""
    order = transform_of(matrix).order
    return as_floats(matrix) if order is None else as_floats(matrix)[:, order.argsort()]


@pytest.mark.filterwarnings("error:.*does not use")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * twin.exhaustive) for name, twin in TWINS.items()]
)
def test_a_converted_file_gives_the_log_probabilities_of_its_twin(name, tmp_path, monkeypatch):
    twin = TWINS[name]
    file = unpack(name, tmp_path)
    expected = scores(LLM(twin.save(tmp_path / "twin"), kv_cache="f32"), IDS)
    assert expected.std() > 0.1
    if "q8_0" in twin.flags:
        # Quantised matmuls round their inputs. So the codes run once as they are, and then as the floats that they
        # stand for after all transforms, which are exactly the twin's.
        assert (scores(LLM(file, kv_cache="f32"), IDS) - expected).abs().median() < 0.1 * expected.std()
        matrix = GgufTensors.matrix
        monkeypatch.setattr(GgufTensors, "matrix", lambda *arguments: as_exact_floats(matrix(*arguments)))
        monkeypatch.setattr(GgufTensors, "locate", lambda *arguments: None)
    torch.testing.assert_close(scores(LLM(file, kv_cache="f32"), IDS), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", TWINS)
def test_the_header_alone_passes_the_checks_that_come_before_a_download(name, tmp_path):
    file = unpack(name, tmp_path)
    config = preview([(WeightFile.at(file), file.open("rb"))]).config
    assert family_of(config)(config).vocab_size == VOCABULARY


def test_each_file_is_small_and_has_its_twin():
    files = set(fixture_of("").parent.iterdir())
    assert files == set(map(fixture_of, TWINS))
    assert [file.name for file in files if file.stat().st_size > _LARGEST_FIXTURE] == []
