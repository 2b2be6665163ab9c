"""Trains a click model on generated data, whose ids have a long tail, and serves it from an export.

python examples/click_model.py FOLDER
torchrun --nproc-per-node 2 examples/click_model.py FOLDER
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tokenmill import embedding

DIM, BATCH, HISTORY, NO_ITEM = 16, 2048, 6, -1


def long_tail(generator, *shape):
    """Ids all over int64, of which the nth is drawn in proportion to 1 / n."""
    ranks = torch.exp(14 * torch.rand(shape, generator=generator, dtype=torch.float64)).long()
    return ranks * 0x2545F4914F6CDD1D


def taste(ids):
    """What the model has to find out: a number for each id."""
    return (ids >> 20 & 255) / 128 - 1


def batch(step, rank=0, ranks=1):
    """This rank's share of ((user, item, items seen before, country), clicked)."""
    generator = torch.Generator().manual_seed(step)
    user, item, history = (long_tail(generator, BATCH, *shape) for shape in ((), (), (HISTORY,)))
    history[torch.rand(history.shape, generator=generator) < 0.3] = NO_ITEM
    country = torch.randint(30, (BATCH,), generator=generator) * 1_000_003_000
    odds = 2 * taste(user) + 2 * taste(item) + taste(country) + taste(history).where(history != NO_ITEM, 0).mean(1)
    clicked = torch.bernoulli(odds.sigmoid(), generator=generator)
    *features, clicked = (x.tensor_split(ranks)[rank] for x in (user, item, history, country, clicked))
    return features, clicked


class ClickModel(nn.Module):
    def __init__(self, group=None):
        super().__init__()
        options = {"admission": embedding.Admission(2, default_value=0), "steps_to_live": 1000, "group": group}
        self.users = embedding.HashEmbedding(DIM, embedding.Adam(lr=0.02), **options)
        self.items = embedding.HashEmbedding(DIM, embedding.Adam(lr=0.02), padding_key=NO_ITEM, **options)
        self.countries = embedding.MappedEmbedding(50, DIM, group=group)
        self.head = nn.Sequential(nn.Linear(4 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, user, item, history, country):
        features = self.users(user), self.items(item), self.items.bags(history), self.countries(country)
        return self.head(torch.cat(features, 1))[:, 0]


def main(folder, steps):
    group, rank, ranks = None, 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = ClickModel(group)
    trained = nn.parallel.DistributedDataParallel(model) if group else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # at its step, the hash tables take one of their own
    scaler = torch.amp.GradScaler("cpu")

    for step in range(1, steps + 1):
        features, clicked = batch(step, rank, ranks)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.binary_cross_entropy_with_logits(trained(*features), clicked)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        if step % 20 == 0 or step == steps:
            embedding.export(model, folder, incremental=step > 20)

    features, clicked = batch(0)
    with torch.no_grad():
        expected = model.eval()(*features)  # on all ranks, since each holds a share of the keys
    if rank == 0:
        served = ClickModel().eval()
        served.head.load_state_dict(model.head.state_dict())
        embedding.load(served, folder)
        predicted = served(*features)
        assert torch.equal(predicted, expected)
        loss = nn.functional.binary_cross_entropy_with_logits(predicted, clicked)
        print(f"{served.users.count()} users and {served.items.count()} items; loss {loss:.3f}, where chance is 0.693")
        print("The export serves the same predictions as the trained model.")
    if group:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the export")
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
