"""The same small model in plain PyTorch and on a job, for tests that do the same to both."""

import os
from functools import partial

import torch
from harness import command
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import sateen.torch

IDS, DIM, RATE = 12, 3, 0.1
STYLES = ["served", "local"]
"""With `sateen.torch.Optimizer`, and with a `torch.optim` optimizer beside `job.step()`."""


def settings(plugin="sgd", **params):
    values = ", ".join(f"{key} = {value}" for key, value in {"lr": RATE, **params}.items())
    return f'optimizers.default = {{ plugin = "{plugin}", params = {{ {values} }} }}'


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.users = embedding
        self.top = nn.Sequential(nn.BatchNorm1d(DIM), nn.Linear(DIM, 1))

    def forward(self, ids):
        return self.top(self.users(ids).tanh()).squeeze(1)


class InCollection(sateen.torch.EmbeddingCollection):
    """The same model with the same names, whose table two features of a collection look up."""

    def __init__(self, job, **options):
        super().__init__(job, {"users": DIM}, {"again": "users"}, **options)
        self.users.load_state_dict({"weight": torch.randn(IDS, DIM)})
        self.top = nn.Sequential(nn.BatchNorm1d(DIM), nn.Linear(DIM, 1))

    def forward(self, ids):
        found = super().forward({"users": ids, "again": ids})
        return self.top(((found["users"] + found["again"]) / 2).tanh()).squeeze(1)


def model(job=None, **options):
    """On the job it has the same values, as a warm start."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        if job and os.environ.get("IN_COLLECTION"):
            return InCollection(job, **options)
        make = nn.Embedding.from_pretrained
        if job:
            make = partial(sateen.torch.Embedding.from_pretrained, job, "users")
        return Model(make(torch.randn(IDS, DIM), freeze=False, **options))


def empty(job=None):
    """A model that stores no rows."""
    return Model(sateen.torch.Embedding(job, "users", DIM) if job else nn.Embedding(IDS, DIM))


def batch(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(IDS, (8,), generator=generator), torch.randn(8, generator=generator)


def loss(model, number):
    ids, targets = batch(number)
    return (model(ids) - targets).square().mean()


def values(model):
    """Every tensor, as the plain model's `state_dict` has it."""
    state = {name: it.clone() for name, it in model.state_dict().items() if name != "users.ids"}
    with torch.no_grad():
        return {**state, "users.weight": model.users(torch.arange(IDS))}


class Side:
    """A model with its optimizer. Without a job, it is the plain one."""

    def __init__(
        self, job=None, style="local", kind=torch.optim.SGD, options=None, given=None, **params
    ):
        self.job, self.style, self.model = job, style, given or model(job, **options or {})
        if job and style == "served":
            self.optimizer = sateen.torch.Optimizer(job, self.model)
        else:
            self.optimizer = kind(self.model.parameters(), **{"lr": RATE, **params})

    def backward(self, number):
        loss(self.model, number).backward()

    def end_step(self):
        if self.job and self.style == "local":
            self.job.step()

    def step(self):
        self.optimizer.step()
        self.end_step()

    def train(self, *numbers):
        for number in numbers:
            self.optimizer.zero_grad()
            self.backward(number)
            self.step()


def assert_same(ours, plain):
    assert_close(ours, plain, rtol=1e-4, atol=1e-5)


def compare(job, style, script, **named):
    """Runs `script` on both sides, whose results and models must then agree."""
    plain, ours = Side(**named), Side(job, style, **named)
    expected = script(plain)
    assert_same(script(ours), expected)
    assert_same(values(ours.model), values(plain.model))


def exported(folder):
    """The newest checkpoint's tensors, as `values` gives a model's."""
    command("checkpoint", "export", str(folder), "export")
    tensors = load_file("export")
    assert tensors.pop("users.ids").tolist() == list(range(IDS))
    return tensors
