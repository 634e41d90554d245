"""Notes this process's optimizers and their schedulers.

PyTorch has no hook for the making of either, so this wraps the one call that each makes.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sateen._errors import InvalidError
from sateen.torch._sessions._schedule import Schedule
from sateen.torch._table._weight import Weight

known: weakref.WeakKeyDictionary[Optimizer, Schedule] = weakref.WeakKeyDictionary()
"""In the order of their making."""
revision = 0
"""It rises with each new group of parameters, and each new scheduler."""
on_new_group: list[Callable[[Optimizer], None]] = []
_unstepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Served(Optimizer):
    """An optimizer whose arithmetic the servers do. All others are local."""


def schedule_of(optimizer: Optimizer) -> Schedule:
    if (schedule := known.get(optimizer)) is None:
        schedule = known[optimizer] = Schedule()
        _unstepped.add(optimizer)
    schedule.note_groups(optimizer)
    return schedule


def parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def weights(optimizer: Optimizer) -> list[Weight]:
    return [parameter for parameter in parameters(optimizer) if type(parameter) is Weight]


def note_step(optimizer: Optimizer) -> None:
    schedule_of(optimizer)
    _unstepped.discard(optimizer)


def in_this_backward() -> list[Optimizer]:
    """The optimizers before their first step, to whose parameters this backward pass will come."""

    def is_reached(parameter: Tensor) -> bool:
        if type(parameter) is Weight or not parameter.requires_grad or is_lazy(parameter):
            return False
        return torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)

    with torch.enable_grad():
        return [it for it in list(_unstepped) if any(map(is_reached, parameters(it)))]


def unscale(optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Does what `GradScaler` leaves to a fused optimizer. False if the step is to be skipped."""
    if getattr(optimizer, "found_inf", 0):
        return False
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        inverse = scale.double().reciprocal().float()
        for gradient in (it.grad for it in parameters if it.grad is not None):
            gradient.detach().mul_(inverse.to(gradient.device))
    return True


_add_param_group = Optimizer.add_param_group


@functools.wraps(_add_param_group)
def _add_and_note(self: Optimizer, param_group: dict[str, Any]) -> None:
    global revision
    _add_param_group(self, param_group)
    schedule_of(self)
    revision += 1
    for parameter in param_group["params"]:
        if type(parameter) is Weight:
            parameter.optimizers.add(self)
    for listener in on_new_group:
        listener(self)


class _NotedOptimizer:
    """The attribute `optimizer` of every scheduler. Without `__get__`, it is read as any other."""

    def __set__(self, scheduler: LRScheduler, optimizer: object) -> None:
        global revision
        for group in optimizer.param_groups if isinstance(optimizer, Served) else []:
            if "lr" not in group and group.get("optimizer"):
                raise InvalidError(
                    f"the plugin of the job's optimizer `{group['optimizer']}` has no `lr` for "
                    f"this `{type(scheduler).__name__}` to move; `sateen status` names the plugin"
                )
        vars(scheduler)["optimizer"] = optimizer
        if isinstance(optimizer, Optimizer) and hasattr(optimizer, "param_groups"):
            schedule_of(optimizer).note_scheduler(scheduler)
            revision += 1


Optimizer.add_param_group = _add_and_note  # type: ignore[method-assign]
LRScheduler.optimizer = _NotedOptimizer()  # type: ignore[assignment]
