"""Ways to load a checkpoint and to compare it with its float twin."""

import torch
from safetensors.torch import load_file

from tokenmill import LLM, SamplingParams
from tokenmill.checkpoints import Checkpoint
from tokenmill.layers import Loader, Placement
from tokenmill.models import model_for
from tokenmill.parallel import WHOLE

from ..engine.tiny import oracle, oracle_scores, random_ids, scores

IDS = random_ids(48)


def load(folder, quant=None, shard=WHOLE):
    """(model, loader), without an engine, so that no product is compiled."""
    checkpoint = Checkpoint(folder)
    model, loader = (
        model_for(checkpoint),
        Loader(checkpoint.tensors(), quant, lambda name: None, Placement(shard=shard)),
    )
    model.load(loader)
    return model, loader


def assert_same_values(folder, twin):
    tensors = Checkpoint(folder).tensors()
    for name, values in load_file(twin / "model.safetensors").items():
        assert name in tensors
        torch.testing.assert_close(tensors.read(name, values.shape).float(), values, rtol=1e-5, atol=1e-6)
    assert not tensors.unread()


def assert_runs_as(folder, twin, mean_error):
    """In prefill and in recorded decode steps, which must give the same bits."""
    llm = LLM(folder, kv_cache="f32")
    [out] = llm.generate([IDS], SamplingParams(max_tokens=8, seed=0, ignore_eos=True, logprobs=True))
    ours = scores(llm, IDS + out.token_ids)
    assert ours[-8:].tolist() == out.logprobs
    assert (ours - oracle_scores(oracle(twin), IDS + out.token_ids)).abs().mean() < mean_error
