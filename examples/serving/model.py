"""The model, as the trainer and the service both build it."""

import torch
from torch import Tensor, nn

import sateen.torch

DIM = 16


class Ranker(nn.Module):
    def __init__(self, source: sateen.Job | sateen.Model) -> None:
        super().__init__()
        self.tables = sateen.torch.EmbeddingBagCollection(
            source, {"user": DIM, "item": DIM}, scale=0.1, evict_after=100_000
        )
        self.top = nn.Sequential(nn.Linear(3 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """The log-odds that each user clicks on the item beside it."""
        rows = self.tables({"user": users, "item": items})
        logits: Tensor = self.top(torch.cat([rows.values(), rows["user"] * rows["item"]], 1))
        return logits[:, 0]
