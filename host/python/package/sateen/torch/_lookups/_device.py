"""Pools on any device, with PyTorch's own kernels. Only the distinct rows cross to it and back."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from sateen.torch import _devices
from sateen.torch._lookups._plan import Bags, Plan, is_awaited
from sateen.torch._tensors import Ids


class _Rows:
    """All rows in one flat tensor: a matrix for each width, whose first row stands for padding."""

    def __init__(self, plan: Plan) -> None:
        by_width = defaultdict[int, list[int]](list)
        for table, use in enumerate(plan.uses):
            by_width[use.weight.home.dim].append(table)
        self.parts: list[Tensor] = []
        self.matrices: dict[int, slice] = {}
        self.spans: dict[int, slice] = {}
        """Each table's values."""
        self.first_rows: dict[int, int] = {}
        end = 0
        for width, tables in by_width.items():
            start, end = end, end + width
            self.parts.append(torch.zeros(width, dtype=torch.float32, device="cpu"))
            for table in tables:
                self.parts.append(torch.from_numpy(plan.rows[table]))
                self.first_rows[table] = (end - start) // width
                self.spans[table] = slice(end, end := end + len(self.parts[-1]))
                plan.rows[table] = None
            self.matrices[width] = slice(start, end)

    def places(self, bags: Bags) -> Ids:
        places = bags.places.astype(np.int64) + self.first_rows[bags.table]
        if bags.padding is not None:
            places[bags.places == bags.padding] = 0
        return places


def pool(
    plan: Plan, weights: Sequence[Tensor | None], device: torch.device, dtype: torch.dtype
) -> Tensor:
    rows = _Rows(plan)

    def kind(place: int) -> tuple[int, str | None, bool]:
        bags, is_weighed = plan.bags[place], weights[place] is not None
        is_row = bags.bounds is None and len(bags.places) == bags.size and bags.padding is None
        return bags.width, None if is_row and not is_weighed else bags.mode, is_weighed

    # Neighbours that are alike share a kernel.
    runs = [(it, list(members)) for it, members in itertools.groupby(range(len(weights)), kind)]
    numbers = []
    for (_, mode, _), members in runs:
        own = [plan.bags[it] for it in members]
        numbers += [np.concatenate(list(map(rows.places, own))), _bounds(own if mode else [])]
    moved = iter(_devices.to_device(list(map(torch.from_numpy, numbers)), device))
    flat = _devices.joined(rows.parts, device)
    if torch.is_grad_enabled():
        tables = (it.weight for it in plan.uses)
        flat = _Moved.apply(*tables, [flat], rows.spans, plan)  # type: ignore[no-untyped-call]
    matrices = {width: flat[it].view(-1, width).to(dtype) for width, it in rows.matrices.items()}

    results = []
    for (width, mode, is_weighed), members in runs:
        places, bounds, size = next(moved), next(moved), plan.bags[members[0]].size
        if mode is None:
            pooled = functional.embedding(places, matrices[width])
        else:
            given = [it.reshape(-1) for place in members if (it := weights[place]) is not None]
            pooled = functional.embedding_bag(
                places,
                matrices[width],
                bounds,
                mode=mode,
                per_sample_weights=_joined(given, device, dtype) if is_weighed else None,
                include_last_offset=True,
                padding_idx=0 if any(plan.bags[it].padding is not None for it in members) else None,
            )
        if plan.is_side_by_side:
            results.append(pooled.view(len(members), size, width).transpose(0, 1).flatten(1))
        else:
            results.append(pooled.flatten())
    return (results[0] if len(results) == 1 else torch.cat(results, dim=-1)).reshape(plan.shape)


def _bounds(features: list[Bags]) -> Ids:
    lengths = [
        np.full(it.size, len(it.places) // max(it.size, 1))
        if it.bounds is None
        else np.diff(it.bounds)
        for it in features
    ]
    return np.cumsum(np.concatenate([np.zeros(1, np.int64), *lengths]))


def _joined(weights: list[Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
    if all(it.is_cpu and not it.requires_grad for it in weights):
        return _devices.joined([it.to(dtype) for it in weights], device)
    return torch.cat([it.to(device, dtype) for it in weights])


class _Moved(torch.autograd.Function):
    """Its inputs are the tables' weights, their rows in a list, each one's span, and the plan."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        rows, ctx.spans, ctx.plan = inputs[-3:]
        ctx.plan.note_lookups(ctx.needs_input_grad[:-3])
        flat: Tensor = rows.pop()
        return flat

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The copy goes on behind the rest of the backward pass. Whoever reads it waits first.
        values = _devices.to_host([gradient.contiguous()])[0].detach().numpy()
        nodes = enumerate(node for node, _ in ctx.next_functions[: len(ctx.spans)])
        own = [values[ctx.spans[table]] if is_awaited(node) else None for table, node in nodes]
        ctx.plan.receive(own, have_arrived=False)
        return *ctx.plan.placeholders(own), None, None, None
