"""Two trainers on three servers compute what one process does under torch.optim."""

from functools import partial

import pytest
import torch
from harness import run
from torch import nn, optim

import sateen.torch

STEPS, BATCH, IDS, PADDING = 50, 16, 200, 0


class Model(nn.Module):
    def __init__(self, embedding, bag):
        super().__init__()
        self.users = embedding("users", 8, padding_idx=PADDING)
        self.tags = bag("tags", 4, mode="mean", padding_idx=PADDING)
        self.words = bag("words", 4, mode="sum")
        # The first layer is cut into several slices.
        self.mlp = nn.Sequential(nn.Linear(24, 1024), nn.Tanh(), nn.Linear(1024, 1))

    def forward(self, users, friends, tags, words, offsets, weights, labels):
        parts = [self.users(users), self.users(friends), self.tags(tags)]
        parts.append(self.words(words, offsets, per_sample_weights=weights))
        logits = self.mlp(torch.cat(parts, 1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def plain():
    torch.manual_seed(1)
    return Model(
        lambda _, dim, **named: nn.Embedding(IDS, dim, sparse=True, **named),
        lambda _, dim, **named: nn.EmbeddingBag(IDS, dim, sparse=True, **named),
    )


def batch(step, trainer):
    generator = torch.Generator().manual_seed(2 * step + trainer)
    draw = partial(torch.randint, generator=generator)
    lengths = draw(4, (BATCH,))
    words = draw(IDS, (int(lengths.sum()),))
    weights = torch.rand(len(words), generator=generator)
    ids = draw(IDS, (BATCH,)), draw(20, (BATCH,)), draw(6, (BATCH, 3)), words
    return *ids, lengths.cumsum(0) - lengths, weights, draw(2, (BATCH,)).float()


def train(job):
    model = Model(partial(sateen.torch.Embedding, job), partial(sateen.torch.EmbeddingBag, job))
    model.load_state_dict(plain().state_dict())
    optimizer = sateen.torch.Optimizer(job, model)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(*batch(step, job.instance)).backward()
        optimizer.step()
    tables = {f"{name}.weight": getattr(model, name).table for name in ["users", "tags", "words"]}
    rows = {name: torch.from_numpy(table.pull(range(IDS))) for name, table in tables.items()}
    return {**{k: v for k, v in model.state_dict().items() if not k.endswith(".ids")}, **rows}


@pytest.mark.parametrize(
    ("plugin", "lr", "for_tables", "for_dense"),
    [
        ("sgd", 0.1, optim.SGD, optim.SGD),
        ("adagrad", 0.01, optim.Adagrad, optim.Adagrad),
        ("adam", 0.001, optim.SparseAdam, optim.Adam),
    ],
)
def test_training_matches_torch_optim(plugin, lr, for_tables, for_dense):
    settings = f'optimizers.default = {{ plugin = "{plugin}", params = {{ lr = {lr} }} }}'
    trained = run(train, settings, servers=3, trainers=2)

    model = plain()
    tables = [model.users.weight, model.tags.weight, model.words.weight]
    optimizers = for_tables(tables, lr=lr), for_dense(model.mlp.parameters(), lr=lr)
    for step in range(STEPS):
        model.zero_grad()
        ((model(*batch(step, 0)) + model(*batch(step, 1))) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()

    for name, initial in plain().state_dict().items():
        assert (model.state_dict()[name] - initial).abs().max() > 1e-3, f"{name} has not moved"
    for state in trained:
        torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=1e-5)
