"""What loading takes: tables are packed in slices, and the estimate holds for every family."""

import pytest
import torch

from tokenmill import ops
from tokenmill.checkpoints import Checkpoint, TensorInfo
from tokenmill.checkpoints.storage import WeightFile
from tokenmill.layers import Loader, vocabulary
from tokenmill.models.footprint import loading_bytes
from tokenmill.parallel import WHOLE, Shard
from tokenmill.quantize import Recipe, quantize

from ..gguf.twins import unpack
from ..quantized.checks import load
from ..tiers import mostly_exhaustive
from .families import FAMILIES, write_family
from .tiny import write_model


def assert_slices_change_no_bit(monkeypatch, source, quant=None, shard=WHOLE):
    whole, whole_loader = load(source, quant, shard)
    sizes = []
    read = WeightFile.read

    def spy(file, name, *others, **options):
        data = read(file, name, *others, **options)
        sizes.extend([data.nbytes] * ("embed_tokens" in name or "token_embd" in name))
        return data

    monkeypatch.setattr(vocabulary, "SLICE_WEIGHTS", 32 * whole.hidden_size)
    monkeypatch.setattr(WeightFile, "read", spy)
    monkeypatch.setattr(Loader, "locate", lambda *arguments: None)  # as on a GPU
    sliced, loader = load(source, quant, shard)
    assert 0 < max(sizes) <= 4 * vocabulary.SLICE_WEIGHTS
    assert (sliced.embedding.format, sliced.embedding.shape) == (whole.embedding.format, whole.embedding.shape)
    assert all(map(torch.equal, sliced.embedding.parts(), whole.embedding.parts()))
    assert loader.weight_bytes == whole_loader.weight_bytes
    assert loader.tensors.unread() == whole_loader.tensors.unread()


@pytest.fixture(scope="module")
def many_words(tmp_path_factory):
    """It has more rows than a K-quant samples."""
    return write_model(tmp_path_factory.mktemp("words"), torch.bfloat16, vocab_size=4203, num_hidden_layers=1)


@pytest.mark.parametrize("shard", [WHOLE, Shard(rank=1, ranks=2)], ids=["whole", "rank"])
@pytest.mark.parametrize("quant", [None, "q8_0", "q4_k"])
def test_a_table_of_floats_in_slices(many_words, monkeypatch, quant, shard):
    assert_slices_change_no_bit(monkeypatch, many_words, quant, shard)


def test_a_gguf_table_in_slices(tmp_path, monkeypatch):
    assert_slices_change_no_bit(monkeypatch, unpack("qwen35-q8_0", tmp_path))


@pytest.mark.parametrize("quant", mostly_exhaustive(["q8_0", "q5_k"], "q5_k"))
def test_a_stored_table_in_slices(tiny, tmp_path, monkeypatch, quant):
    quantize(tiny, tmp_path / "out", Recipe(quant), "some text")
    assert_slices_change_no_bit(monkeypatch, tmp_path / "out")


def test_the_estimate_leaves_no_room_for_a_whole_table_of_floats():
    shape = 262144, 8960  # Gemma 4 E2B's
    weights = shape[0] * shape[1]
    table = TensorInfo(name="model.embed_tokens_per_layer.weight", shape=shape, nbytes=2 * weights, is_float=True)
    assert loading_bytes([table], "q8_0") == pytest.approx(weights * 8.5 / 8, rel=0.02)


@pytest.mark.parametrize("family", mostly_exhaustive(FAMILIES, "nemotron_h:latent"))
def test_the_estimate_for_every_family(tmp_path, family):
    sizes = {key: 256 for key in FAMILIES[family] if key.endswith(("intermediate_size", "latent_size"))}
    sizes |= {"hidden_size": 768, "intermediate_size": 256, "dtype": torch.bfloat16}
    if family == "phi3":  # whose factors for RoPE must fit the size of a head
        del sizes["hidden_size"]
    folder = write_family(tmp_path, family, **sizes)
    with ops.use_reference():
        model, loader = load(folder, "q8_0")
    held = model.held(Checkpoint(folder).inventory())
    largest = max(tensor.nbytes // (tensor.shape[0] if len(tensor.shape) > 2 else 1) for tensor in held)
    assert loading_bytes(held, "q8_0") - largest == pytest.approx(loader.weight_bytes, rel=0.1)
