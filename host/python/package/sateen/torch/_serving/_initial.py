"""The initial values of a table's rows, for a model that has no job."""

import json
import math

import torch
from torch import Tensor

from sateen import _native

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _shifted(value: Tensor, by: int) -> Tensor:
    """As `>>` of an unsigned integer."""
    return (value >> by) & ((1 << 64 - by) - 1)


def _mix(value: Tensor) -> Tensor:
    value = (value ^ _shifted(value, 30)) * _signed(0xBF58476D1CE4E5B9)
    value = (value ^ _shifted(value, 27)) * _signed(0x94D049BB133111EB)
    return value ^ _shifted(value, 31)


class Initial:
    """`description` is what an export says of a table, as docs/checkpoints.md explains."""

    def __init__(self, description: str, dim: int) -> None:
        self._description, self._dim = description, dim
        self.of(torch.zeros(1, dtype=torch.int64, device="cpu"))
        parsed = json.loads(description)
        ((self._kind, options),) = parsed["init"].items()
        (self._scale,) = options.values()
        self._key, self._dtype = _signed(parsed["key"]), getattr(torch, parsed["dtype"])

    def of(self, ids: Tensor) -> Tensor:
        """The job's own rows for one-dimensional ids."""
        rows = torch.empty(len(ids), self._dim, dtype=torch.float32, device="cpu")
        flat = ids.cpu().contiguous().numpy().view("uint64")
        _native.initial_rows(self._description, flat, rows.numpy().ravel())
        return rows

    def traced(self, ids: Tensor) -> Tensor:
        """As `of`, in PyTorch's operations, whose logarithms and sines differ in the last bit."""
        counts = torch.arange(1, self._dim + self._dim % 2 + 1, device=ids.device)
        states = _mix(_mix(ids) + self._key).unsqueeze(1) + counts * _signed(_GOLDEN_GAMMA)
        units = (_shifted(_mix(states), 41).float() + 0.5) / 2**23
        if self._kind == "uniform":
            rows: Tensor = (2 * units - 1) * self._scale
        else:
            radius, angle = (
                self._scale * (-2 * units[:, ::2].log()).sqrt(),
                math.tau * units[:, 1::2],
            )
            rows = torch.stack([radius * angle.sin(), radius * angle.cos()], 2).flatten(1)
        return rows[:, : self._dim].to(self._dtype).float()
