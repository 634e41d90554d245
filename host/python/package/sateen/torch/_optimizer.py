"""Puts a module's dense parameters on the servers."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from sateen import _arguments, _native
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
    version: int | None = None
    """Of `local` after the last pull. PyTorch counts each change in place."""


@dataclass
class _Ending:
    """A step that has begun, so that an interrupted one can be taken up anywhere."""

    step: int
    gradients: list[tuple[_native.Dense, Floats]]
    """The native step empties it."""


_mirrored: weakref.WeakKeyDictionary[Job, weakref.WeakValueDictionary[str, nn.Parameter]] = (
    weakref.WeakKeyDictionary()
)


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
        self._ending: _Ending | None = None
        mirrored = _mirrored.setdefault(job, weakref.WeakValueDictionary())
        for name, parameter in module.named_parameters():
            # `torch.compile` adds this to the names of what it wraps.
            name = name.replace("_orig_mod.", "")
            chosen = optimizer(name) if callable(optimizer) else optimizer
            if chosen is None:
                continue
            if isinstance(parameter, nn.UninitializedParameter):
                raise InvalidError(f"`{name}` has no shape yet; run the lazy module once first")
            if not parameter.is_floating_point():
                raise InvalidError(f"`{name}`: expected real numbers, got {parameter.dtype}")
            if parameter.is_inference():
                raise InvalidError(f"`{name}` was made under `inference_mode`; use `no_grad`")
            if mirrored.setdefault(name, parameter) is not parameter:
                warnings.warn(
                    f"another Optimizer has `{name}` too, so both get the same values; give one "
                    "Optimizer all modules, as an `nn.ModuleDict`",
                    stacklevel=2,
                )
            if parameter.numel():
                _arguments.check_shape(parameter.shape, f"dense tensor `{name}`")
                remote = job.dense(name, _tensors.floats(parameter), chosen)
                self._mirrors.append(_Mirror(parameter, remote))
        self.pull()
        job._mirrors.add(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients of the parameters on the servers, and of the module's tables."""
        self._ending = None
        self._job._outbox.discard(part.table for part in self._embeddings())
        for mirror in self._mirrors:
            if set_to_none or mirror.local.grad is None:
                mirror.local.grad = None
            else:
                mirror.local.grad.detach_().zero_()

    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Pushes all gradients, ends the job's step, and pulls the new values.

        If any gradient holds NaN or infinity, this raises, nothing is pushed, and the step stays
        open. After an interruption, call it again if the job's `current_step` has not risen, and
        `pull` if it has.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        job, is_resumed = self._job, self._ending is not None
        ending = self._ending = self._ending or _Ending(job.current_step, self._gradients())
        try:
            if not is_resumed or job.current_step == ending.step:
                job._native.step(job._outbox.held, ending.gradients)
        except InvalidError:
            self._ending = None
            raise
        self._pull([mirror for mirror in self._mirrors if mirror.local.requires_grad])
        self._ending = None
        return loss

    def pull(self) -> None:
        """Gives the module the servers' current values, as an evaluator needs."""
        for part in self._embeddings():
            part._prefetches.clear()
        self._pull(self._mirrors)
        if self._ending and self._ending.step < self._job.current_step:
            self._ending = None

    def _embeddings(self) -> list[Rows]:
        return [part for part in self._module.modules() if isinstance(part, Rows)]

    def _gradients(self) -> list[tuple[_native.Dense, Floats]]:
        gradients, current = [], set(map(id, self._module.parameters()))
        for mirror in self._mirrors:
            if id(mirror.local) not in current:
                raise InvalidError(
                    f"{mirror.remote} was replaced in the module; move the module and load its "
                    "state before making the Optimizer"
                )
            if mirror.version not in (None, mirror.local._version):
                warnings.warn(
                    f"{mirror.remote} was changed in this process, which the servers do not see; "
                    "load a state_dict before making the Optimizer",
                    stacklevel=3,
                )
                mirror.version = None
            if mirror.local.grad is not None:
                gradients.append(
                    (mirror.remote._native, _tensors.floats(mirror.local.grad).ravel())
                )
        if gradients and not self._module.training:
            warnings.warn("under `eval()`, no dense gradient is pushed", stacklevel=3)
            return []
        return gradients

    def _pull(self, mirrors: list[_Mirror]) -> None:
        started = [mirror.remote.prefetch() for mirror in mirrors]
        for mirror, prefetch in zip(mirrors, started, strict=True):
            local, mirror.version = mirror.local.detach(), None
            if local.is_cpu and local.dtype == torch.float32 and local.is_contiguous():
                prefetch.wait(out=local.numpy())
                # Autograd then refuses a graph that was built from the old values.
                torch.autograd.graph.increment_version(local)
            else:
                local.copy_(torch.from_numpy(prefetch.wait()))
            mirror.version = mirror.local._version
