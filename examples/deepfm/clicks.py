"""Made-up clicks, which depend on single features and on pairs of them."""

import torch
from torch import Tensor

FIELDS = 6
FEATURES = FIELDS * 200
RECORDS = 16_384
BATCH = 32

_random = torch.Generator().manual_seed(7)
_effects = 0.7 * torch.randn(FEATURES, generator=_random)
_tastes = 0.7 * torch.randn(FEATURES, 2, generator=_random)


def _records(count: int) -> tuple[Tensor, Tensor]:
    values = FEATURES // FIELDS
    ids = torch.randint(values, (count, FIELDS), generator=_random) + values * torch.arange(FIELDS)
    logits = _effects[ids].sum(1) + (_tastes[ids[:, 0]] * _tastes[ids[:, 1]]).sum(1)
    return ids, torch.bernoulli(logits.sigmoid(), generator=_random)


TRAINING = _records(RECORDS)
VALIDATION = _records(RECORDS // 4)


def batch(number: int) -> tuple[Tensor, Tensor]:
    """It depends on its number alone, so a restarted trainer goes on with the right one."""
    start = number * BATCH % RECORDS
    ids, labels = TRAINING
    return ids[start : start + BATCH], labels[start : start + BATCH]
