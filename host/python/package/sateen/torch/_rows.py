"""What `Embedding` and `EmbeddingBag` share: a table's rows as a tensor, with autograd."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sateen import _arguments
from sateen._arguments import Floats, Ids
from sateen._errors import InvalidError
from sateen._job import Init, Job, TableOptions
from sateen._parameters import Prefetch, Table
from sateen.torch import _tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Self = TypeVar("_Self", bound="Rows")

MAX_PREFETCHES = 16
"""That a module keeps unused. A further one cancels the oldest."""


class _Pulled(torch.autograd.Function):
    """Brings rows into the graph, and hands their gradient to `receive`."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, rows: Floats, receive: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.receive = receive
        return torch.from_numpy(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.receive(gradient)
        return None, None, None


@dataclass(eq=False)
class _Started:
    ids: Ids
    step: int
    prefetch: Prefetch


class _Prefetches(deque[_Started]):
    def __deepcopy__(self, memo: object) -> "_Prefetches":
        return _Prefetches(maxlen=MAX_PREFETCHES)


class Rows(nn.Module):
    _like: Tensor

    def __init__(
        self,
        job: Job,
        name: str,
        embedding_dim: int,
        *,
        optimizer: str = "default",
        init: Init = "normal",
        scale: float = 0.01,
        padding_idx: int | None = None,
        freeze: bool = False,
        **options: "Unpack[TableOptions]",
    ) -> None:
        super().__init__()
        if not isinstance(job, Job):
            raise _arguments.unexpected("the job from `sateen.connect()`", job)
        self._padding = None
        if padding_idx is not None:
            self._padding = np.uint64(_arguments.one_id(padding_idx, "padding_idx"))
        self._job = job
        self._prefetches = _Prefetches(maxlen=MAX_PREFETCHES)
        self.table: Table = job.table(name, embedding_dim, optimizer, init, scale=scale, **options)
        self.freeze = freeze
        """While it is true, the rows get no gradients."""
        # It follows `to`, so it tells the device and type that the rest of the model has.
        self.register_buffer("_like", torch.empty(0), persistent=False)

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    def prefetch(self, ids: Tensor) -> None:
        """Starts to pull rows, for a call with equal ids in this step or the next."""
        flat = _tensors.ids(ids, self.table, self.embedding_dim)
        if started := self._started(flat):
            if self._job.is_trainer:
                return
            # A reader has no steps that would tell its age.
            self._prefetches.remove(started)
        self._prefetches.append(_Started(flat, self._step(), self.table.prefetch(flat)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the table's gradients. A parent's `zero_grad` does not call this."""
        self._job._outbox.discard([self.table])

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        """Sets `freeze`. A parent's `requires_grad_` does not call this."""
        self.freeze = not requires_grad
        return self

    def _step(self) -> int:
        return self._job.current_step if self._job.is_trainer else 0

    def _started(self, ids: Ids) -> _Started | None:
        while self._prefetches and self._prefetches[0].step < self._step() - 1:
            self._prefetches.popleft()
        return next((it for it in self._prefetches if np.array_equal(it.ids, ids)), None)

    def _pull(self, ids: Ids, device: torch.device) -> Tensor:
        """A row for each id, on the module's device or else on `device`."""
        if started := self._started(ids):
            self._prefetches.remove(started)
        rows = started.prefetch.wait() if started else self.table.pull(ids)
        kept = None if self._padding is None else ids != self._padding
        if kept is not None:
            rows[~kept] = 0

        def receive(gradient: Tensor) -> None:
            if not self._job.is_trainer:
                raise InvalidError(
                    f"{self.table}: only a trainer can have gradients; set `trainer = true` in "
                    "its group, or call `eval()`"
                )
            values = _tensors.floats(gradient, copy=kept is None)
            if kept is None:
                self._job._outbox.hold(self.table, ids, values)
            else:
                self._job._outbox.hold(self.table, ids[kept], values[kept])

        if self.training and not self.freeze and torch.is_grad_enabled():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            pulled: Tensor = _Pulled.apply(anchor, rows, receive)  # type: ignore[no-untyped-call]
        else:
            pulled = torch.from_numpy(rows)
        return pulled.to(device if self._like.is_cpu else self._like.device, self._like.dtype)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *others: Any, **named: Any
    ) -> None:
        """A warm start from `weight`, whose rows are those of `ids`, or else of 0, 1, 2 and on."""
        # PyTorch gives each module a dict of its own, so the caller's keeps these keys.
        weight = state_dict.pop(f"{prefix}weight", None)
        if weight is not None:
            ids = state_dict.pop(f"{prefix}ids", None)
            if not isinstance(weight, Tensor) or weight.dim() != 2:
                raise InvalidError(f"{self.table}: expected `{prefix}weight` to be a matrix")
            _arguments.check_count(len(weight), 0, self.table)
            self.table.warm_start(
                np.arange(len(weight)) if ids is None else _tensors.ids(ids, self.table),
                _tensors.floats(weight),
            )
        super()._load_from_state_dict(state_dict, prefix, *others, **named)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.table.dim}"
