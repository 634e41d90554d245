"""One call of an embedding or of a collection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sateen.torch._lookups import _device, _host
from sateen.torch._lookups._plan import Feature, Plan, Started, Use


def look_up(
    uses: Sequence[Use], features: Sequence[Feature], device: torch.device, started: Started
) -> Tensor:
    """The result is on the first table's device, or on `device` if that table is on the CPU."""
    plan, like = Plan(uses, features, started), uses[0].weight.like
    weights, device = [it.weights for it in features], device if like.is_cpu else like.device
    # Sums of 16-bit values would lose too much.
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if device.type == "cpu" and dtype == torch.float32:
        return _host.pool(plan, weights).to(like.dtype)
    return _device.pool(plan, weights, device, dtype).to(like.dtype)
