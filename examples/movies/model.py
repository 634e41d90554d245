"""DeepFM: a linear model, a factorization machine and an MLP, on shared vectors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

FACTORS = 8


class DeepFM(nn.Module):
    def __init__(self, embedding: Callable[[str, int], nn.Module]) -> None:
        """`embedding` makes a table from its name and width, for training or for serving."""
        super().__init__()
        self.user_bias = embedding("user_bias", 1)
        self.film_bias = embedding("film_bias", 1)
        self.users = embedding("users", FACTORS)
        self.films = embedding("films", FACTORS)
        self.mlp = nn.Sequential(nn.Linear(2 * FACTORS, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: Tensor, films: Tensor) -> Tensor:
        user, film = self.users(users), self.films(films)
        linear = self.user_bias(users) + self.film_bias(films)
        pair = (user * film).sum(1, keepdim=True)
        logits: Tensor = linear + pair + self.mlp(torch.cat([user, film], 1))
        return logits.squeeze(1)
