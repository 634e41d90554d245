"""Puts a module's dense parameters on the servers."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from sateen import _arguments
from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._job import Job
from sateen._parameters import Dense
from sateen.torch import _tensors
from sateen.torch._rows import Rows

_Loss = TypeVar("_Loss")


@dataclass
class _Mirror:
    local: nn.Parameter
    remote: Dense
    version: int = 0
    """Of `local` after the last pull. PyTorch counts each change in place."""


class Optimizer:
    """Stands where a `torch.optim` optimizer would, while the job's optimizers do the arithmetic.

    Each of `module`'s parameters becomes a dense tensor of its name, and takes the values that win
    there: a checkpoint's, or else the first trainer's. `optimizer` names one in the job file. It
    can also be a function from a parameter's name to that, or to None for one that stays local.
    """

    def __init__(
        self,
        job: Job,
        module: nn.Module,
        optimizer: str | Callable[[str], str | None] = "default",
    ) -> None:
        if not isinstance(job, Job):
            raise _arguments.unexpected("the job from `sateen.connect()`", job)
        if not isinstance(module, nn.Module):
            raise _arguments.unexpected("a module, whose parameters have names", module)
        self._job, self._module = job, module
        self._mirrors: list[_Mirror] = []
        self._is_ending = False
        """The gradients are handed over, but the step has not ended."""
        for name, parameter in module.named_parameters():
            chosen = optimizer(name) if callable(optimizer) else optimizer
            if chosen is None:
                continue
            if isinstance(parameter, nn.UninitializedParameter):
                raise InvalidError(f"`{name}` has no shape yet; run the lazy module once first")
            if not parameter.is_floating_point():
                raise InvalidError(f"`{name}`: expected real numbers, got {parameter.dtype}")
            if parameter.numel():
                remote = job.dense(name, _tensors.floats(parameter), chosen)
                self._mirrors.append(_Mirror(parameter, remote))
        self.pull()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients of the parameters on the servers, and of the module's tables."""
        self._is_ending = False
        tables = (part.table for part in self._module.modules() if isinstance(part, Rows))
        self._job._outbox.discard(tables)
        for mirror in self._mirrors:
            if set_to_none or mirror.local.grad is None:
                mirror.local.grad = None
            else:
                mirror.local.grad.detach_().zero_()

    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Pushes all gradients, ends the job's step, and pulls the new values.

        If any gradient holds NaN or infinity, this raises, nothing is pushed, and the step stays
        open. Called again after an interruption, it completes the same step.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self._is_ending:
            self._job._outbox.seal(self._gradients())
            self._is_ending = True
        try:
            self._job.step()
        except InvalidError:
            self._is_ending = False
            raise
        self._is_ending = False
        self._pull([mirror for mirror in self._mirrors if mirror.local.requires_grad])
        return loss

    def pull(self) -> None:
        """Gives the module the servers' current values, as an evaluator needs."""
        self._pull(self._mirrors)

    def _gradients(self) -> list[tuple[Dense, Floats]]:
        gradients = []
        for mirror in self._mirrors:
            if mirror.local._version != mirror.version:
                warnings.warn(
                    f"{mirror.remote} was changed in this process, which the servers do not see; "
                    "load a state_dict before making the Optimizer",
                    stacklevel=3,
                )
                mirror.version = mirror.local._version
            if mirror.local.grad is not None:
                gradients.append((mirror.remote, _tensors.floats(mirror.local.grad)))
        if gradients and not self._module.training:
            warnings.warn("under `eval()`, no dense gradient is pushed", stacklevel=3)
            return []
        return gradients

    def _pull(self, mirrors: list[_Mirror]) -> None:
        started = [mirror.remote.prefetch() for mirror in mirrors]
        for mirror, prefetch in zip(mirrors, started, strict=True):
            local = mirror.local.detach()
            if local.is_cpu and local.dtype == torch.float32 and local.is_contiguous():
                prefetch.wait(out=local.numpy())
                # Autograd then refuses a graph that was built from the old values.
                torch.autograd.graph.increment_version(local)
            else:
                local.copy_(torch.from_numpy(prefetch.wait()))
            mirror.version = mirror.local._version
