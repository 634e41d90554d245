"""Pools on the CPU, in one native call each way and one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sateen import _native
from sateen.torch._lookups._plan import Plan, is_awaited


def pool(plan: Plan, weights: Sequence[Tensor | None]) -> Tensor:
    """`weights` are those of each feature's ids."""
    flat = {
        place: it.reshape(-1).to("cpu", torch.float32).contiguous()
        for place, it in enumerate(weights)
        if it is not None
    }
    for place, values in flat.items():
        plan.bags[place] = plan.bags[place]._replace(weights=values.detach().numpy())
    if not torch.is_grad_enabled():
        return _pooled(plan)
    inputs = *(it.weight for it in plan.uses), *flat.values()
    pooled: Tensor = _Pooled.apply(*inputs, list(flat), plan)  # type: ignore[no-untyped-call]
    return pooled


def _pooled(plan: Plan) -> Tensor:
    out = torch.empty(plan.shape, dtype=torch.float32, device="cpu")
    _native.pool(plan.rows, plan.bags, plan.layout(plan.shape[-1]), out.numpy().reshape(-1))
    return out


class _Pooled(torch.autograd.Function):
    """Its inputs are the tables' weights, the ids' weights, the features of those, and the plan."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.weighed, ctx.plan = weighed, plan = inputs[-2:]
        count, out = len(plan.uses), _pooled(plan)
        plan.note_lookups(ctx.needs_input_grad[:count])
        learnt = zip(weighed, ctx.needs_input_grad[count:], strict=False)
        read = {plan.bags[place].table for place, is_learnt in learnt if is_learnt}
        # A program may keep its losses, and with them this node. Autograd frees what it saves.
        ctx.kept = [it for it in range(count) if it in read or plan.uses[it].mode == "max"]
        rows = (torch.from_numpy(plan.rows[it]) for it in ctx.kept)
        ctx.save_for_backward(*rows, *inputs[count:-2])
        plan.rows = [None] * count
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, count = ctx.plan, len(ctx.plan.uses)
        # Reading them refuses weights that were changed since the forward pass.
        saved, rows = ctx.saved_tensors, list(plan.rows)
        for table, own in zip(ctx.kept, saved, strict=False):
            rows[table] = own.detach().numpy()
        is_weighed = dict(zip(ctx.weighed, ctx.needs_input_grad[count:], strict=False))
        sizes = [
            len(ids) * use.weight.home.dim if is_awaited(node) else None
            for use, ids, (node, _) in zip(plan.uses, plan.ids, ctx.next_functions, strict=False)
        ]
        flat, stride = _flattened(gradient)
        wanted = [is_weighed.get(it, False) for it in range(len(plan.bags))]
        layout = plan.layout(stride)
        sums, weights = _native.unpool(rows, plan.bags, layout, flat.numpy(), sizes, wanted)
        plan.receive(sums, have_arrived=True)
        results = plan.placeholders(sums)
        for values in (weights[it] for it in ctx.weighed):
            results.append(None if values is None else torch.from_numpy(values))
        return *results, None, None


def _flattened(gradient: Tensor) -> tuple[Tensor, int]:
    """Its memory, and the distance between its rows. That of a part of a `cat` is not copied."""
    gradient, width = gradient.detach().resolve_neg(), gradient.shape[-1]
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    if gradient.dim() == 2 and gradient.numel() and gradient.stride(1) == 1:
        stride = gradient.stride(0)
        return gradient.as_strided(((len(gradient) - 1) * stride + width,), (1,)), stride
    return gradient.contiguous().view(-1), width
