import pytest

from ..engine.families import write_family
from ..engine.tiny import write_model


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """Its last groups and blocks of 128 are partial, and its fused projections do not start at a block."""
    sizes = {"hidden_size": 160, "intermediate_size": 576, "initializer_range": 0.05, "attention_bias": True}
    return write_model(tmp_path_factory.mktemp("dense"), num_attention_heads=4, **sizes)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A dense layer, and then one with routed and shared experts."""
    sizes = {"hidden_size": 96, "moe_intermediate_size": 128, "initializer_range": 0.05, "tie_word_embeddings": False}
    return write_family(tmp_path_factory.mktemp("mixture"), "ernie4_5_moe", **sizes)
