"""The task: from a user and a film, tell whether the rating is 8 or more."""

import os
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

FILE = Path(os.environ.get("RATINGS", Path(__file__).with_name("ratings.dat")))


def load() -> tuple[TensorDataset, TensorDataset]:
    """Users, films and labels: the first 80% by time for training, and the rest for testing."""
    if not FILE.is_file():
        raise SystemExit(f"{FILE} is missing; README.md says where to get it")
    records = []
    for number, line in enumerate(FILE.read_text("utf-8-sig").splitlines(), 1):
        try:
            if line.strip():
                user, film, rating, time = map(int, line.split("::"))
                records.append((user, film, rating, time))
        except ValueError:
            raise SystemExit(f"{FILE}:{number}: expected user::film::rating::time") from None
    records.sort(key=lambda record: record[3])
    train, test = torch.tensor(records).tensor_split([len(records) * 4 // 5])
    return _examples(train), _examples(test)


def _examples(records: Tensor) -> TensorDataset:
    users, films, ratings, _ = records.T.contiguous()
    return TensorDataset(users, films, (ratings >= 8).float())


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive scores above a negative. A tie counts as half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return float((below + not_above).sum()) / (2 * len(positives) * len(negatives))
