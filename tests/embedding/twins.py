"""One small model, built around one of our tables or around `nn.Embedding`, with the same rows at the start."""

import torch
from torch import nn

from tokenmill import embedding as e

COUNT = 24
DIM = 5
SPREAD = 2**56 + 12345
KEYS = torch.arange(COUNT) * SPREAD
START = torch.randn(COUNT, DIM, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table
        self.head = nn.Linear(DIM, 1)
        with torch.no_grad():
            self.head.weight.copy_(torch.linspace(-1, 1, DIM))
            self.head.bias.zero_()

    def look_up(self, ids):
        return self.table(ids if isinstance(self.table, nn.Embedding) else ids * SPREAD)

    def forward(self, ids, with_table=True):
        """It looks up twice in a pass."""
        if not with_table:
            return self.head(START[ids[:, 0]])[:, 0]
        return self.head(self.look_up(ids[:, 0]) + self.look_up(ids[:, 1]).tanh())[:, 0]

    def results(self):
        training = self.training
        with torch.no_grad():
            rows = self.eval().look_up(torch.arange(COUNT))
        self.train(training)
        return rows, self.head.weight.detach(), self.head.bias.detach()


def theirs(sparse=False):
    return Model(nn.Embedding.from_pretrained(START.clone(), freeze=False, sparse=sparse))


def ours(optimizer=None, filled=True, **options):
    table = e.HashEmbedding(DIM, optimizer, **options)
    if filled:
        table.assign(KEYS, START)
    return Model(table)


def batch(number):
    """Returns (ids [6, 2], labels [6]). Some keys repeat, and most are absent."""
    generator = torch.Generator().manual_seed(number)
    return torch.randint(COUNT, (6, 2), generator=generator), torch.randn(6, generator=generator)


def loss_of(model, number, **options):
    ids, labels = batch(number)
    return (model(ids, **options).float() - labels).square().mean()


def train(model, optimizer, numbers=range(5)):
    for number in numbers:
        optimizer.zero_grad()
        loss_of(model, number).backward()
        optimizer.step()
    return model


def assert_alike(one, other, tolerance=2e-5):
    torch.testing.assert_close(one.results(), other.results(), atol=tolerance, rtol=tolerance)
