"""The parameter that stands for a table among a module's `parameters()`."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.hooks import RemovableHandle

from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen.torch import _tensors
from sateen.torch._table import _gradient
from sateen.torch._table._gradient import Gradient
from sateen.torch._table._listed import NO_IDS, Listed, Source
from sateen.torch._table._row_tensor import RowTensor, as_listed
from sateen.torch._table._storage import Copy, Storage
from sateen.torch._tensors import Ids

MAX_RECENT = 256

Padding = tuple[int, Floats]
"""A padding id, and what a lookup gives for it while its row is not stored."""


class _Pulled(torch.autograd.Function):
    """Brings rows into the graph, and hands their gradient to `receive`."""

    @staticmethod
    def forward(
        ctx: Any, weight: "Weight", rows: Floats, receive: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.receive, ctx.like = receive, weight.like
        return torch.from_numpy(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.receive(gradient)
        # DDP waits until autograd has given every parameter a gradient.
        return torch.empty_like(ctx.like), None, None


class Weight(RowTensor, nn.Parameter):
    """Reading it fetches rows, and its `grad` holds the gradients that the next step pushes."""

    home: Storage
    padding: Padding | None
    like: Tensor
    """A plain tensor without rows, of this one's type, device and width."""
    gradient: Gradient | None
    recent: "deque[Ids]"
    """The ids of the last lookups that need a gradient. A penalty on the weight includes them."""
    is_hidden: bool
    """While a local optimizer takes its step, `grad` is None, so the optimizer passes over it."""
    optimizers: "weakref.WeakSet[torch.optim.Optimizer]"
    """Those that were given it."""
    on_gradient: Callable[["Weight"], None] | None
    _grad_tensor: RowTensor | None
    _hooks: "OrderedDict[int, Callable[[Tensor], Tensor | None]] | None"
    _arriving: Gradient | None
    """What this backward pass has given so far, where hooks must see it first."""

    def __new__(
        cls, storage: Storage, like: Tensor, requires_grad: bool, padding: Padding | None
    ) -> "Weight":
        like = like.new_empty(0, storage.dim)
        weight = Tensor._make_subclass(cls, like, requires_grad)
        weight.home, weight.like, weight.padding = storage, like, padding
        weight.gradient = weight._grad_tensor = weight._hooks = weight._arriving = None
        weight.is_hidden, weight.optimizers, weight.on_gradient = False, weakref.WeakSet(), None
        weight.recent = deque(maxlen=MAX_RECENT)
        return weight

    @property
    def _source(self) -> Source:  # type: ignore[override]
        return _Rows(self, is_detached=False)

    @property
    def grad(self) -> Tensor | None:
        gradient, tensor = self.gradient, self._grad_tensor
        if gradient is None or (self.is_hidden and _tensors.steps_under_way()):
            return None
        if tensor is None or tensor._source is not gradient:
            tensor = self._grad_tensor = RowTensor.of(gradient, self.like)
        return tensor

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.is_hidden = False
        if value is None:
            self.gradient = self._grad_tensor = None
            self.recent.clear()
        elif (
            isinstance(value, RowTensor)
            and isinstance(value._source, Gradient)
            and (value._source.storage is self.home)
        ):
            self.gradient = value._source
        else:
            listed = as_listed(value, self)
            self.gradient = Gradient(self.home, self.like)
            self.gradient.replace(listed)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def look_up(self, ids: Ids) -> Tensor:
        """The ids' rows on the CPU."""
        rows = self.read(ids)
        if not (torch.is_grad_enabled() and self.requires_grad):
            return torch.from_numpy(rows)

        self.recent.append(ids)

        def receive(gradient: Tensor) -> None:
            self.receive([(ids, _tensors.floats(gradient, copy=True))])

        pulled: Tensor = _Pulled.apply(self, rows, receive)  # type: ignore[no-untyped-call]
        return pulled

    def read(self, ids: Ids) -> Floats:
        rows = self.home.read(ids)
        if self.padding and (padded := ids == self.padding[0]).any():
            if np.array_equal(rows[padded.argmax()], self.padding[1]):
                rows[padded] = 0
        return rows

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Weight":
        """The weight after `Module.to` and the like: itself, if PyTorch can convert it in place."""
        like, weight = move(self.like), self
        if torch._has_compatible_shallow_copy_type(self.like, like):
            with torch._C.DisableTorchFunctionSubclass():
                Tensor.grad.__set__(self, None)  # type: ignore[union-attr]
                self.data = like
        else:
            weight = Weight(self.home, like, self.requires_grad, self.padding)
            weight.gradient, weight.on_gradient = self.gradient, self.on_gradient
        weight.like, weight._grad_tensor = like, None
        if weight.gradient:
            weight.gradient.follow(like)
        return weight

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        if self._hooks is None:
            # Autograd calls this once in a backward pass, after all lookups have had their turn.
            with torch._C.DisableTorchFunctionSubclass():
                run = partial(Weight._run_hooks, weakref.proxy(self))
                Tensor.register_hook(self, run)  # type: ignore[no-untyped-call]
            self._hooks = OrderedDict()
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def receive(self, batches: Sequence[tuple[Ids, Floats]]) -> None:
        """Takes the gradient of one lookup, from autograd."""
        if self._hooks:
            self._arriving = self._arriving or Gradient(self.home, self.like)
            self._arriving.add(batches)
        else:
            self._accumulate(batches)

    def _run_hooks(self, empty: Tensor) -> None:
        arrived, self._arriving = self._arriving, None
        if arrived is None:
            return
        tensor = RowTensor.of(arrived, self.like)
        for hook in list((self._hooks or {}).values()):
            if (result := hook(tensor)) is not None:
                arrived.replace(as_listed(result, self))
        self._accumulate(arrived.batches())

    def _accumulate(self, batches: Sequence[tuple[Ids, Floats]]) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            if not self.requires_grad:
                return
        with _gradient.lock:
            self.gradient = self.gradient or Gradient(self.home, self.like)
            self.gradient.add(batches)
            self.is_hidden = False
            if self.on_gradient:
                self.on_gradient(self)

    def _as_copy(self) -> tuple[Storage, Tensor, bool, Padding | None]:
        return (
            Copy(self.home, *self.home.stored()),
            self.like,
            self.requires_grad,
            self.padding,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        return Weight(*self._as_copy())

    def __reduce_ex__(self, protocol: object) -> Any:
        return Weight, self._as_copy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter that stands for {self.home}"


class _Rows(Source):
    """A table's rows, as operations on its weight see them."""

    is_fetched = True

    def __init__(self, weight: Weight, *, is_detached: bool) -> None:
        super().__init__(weight.home)
        self._weight, self._is_detached = weight, is_detached

    def ids(self) -> Ids:
        gradient = self._weight.gradient
        with_gradient = gradient.looked_up() if gradient else NO_IDS
        return np.unique(
            np.concatenate([self.storage.stored_ids(), with_gradient, *self._weight.recent])
        )

    def read(self, ids: Ids) -> Listed:
        weight = self._weight
        rows = torch.zeros(0, self.storage.dim, device="cpu")
        if len(ids):
            rows = torch.from_numpy(weight.read(ids)) if self._is_detached else weight.look_up(ids)
        values = torch.cat([rows.to(weight.like), weight.like.new_zeros(1, self.storage.dim)])
        return Listed(ids, values, _Initial(self.storage, weight.padding))

    def write(self, listed: Listed) -> None:
        self.storage.write(listed.ids, _tensors.floats(listed.values[:-1]), replaces=False)

    def replace(self, listed: Listed) -> None:
        # Only a plain matrix and a copy of a weight say what every row is to be.
        is_matrix = listed.others is None and len(listed.ids) and not listed.values[-1].any()
        if not (is_matrix or isinstance(listed.others, _Initial) or isinstance(self.storage, Copy)):
            raise InvalidError(
                f"{self.storage}: values that were computed from a weight say nothing of the ids "
                "without a row; assign a plain matrix or a clone of the weight, or average weights "
                "in a `deepcopy` of the model and load its `state_dict()`"
            )
        self.storage.write(listed.ids, _tensors.floats(listed.values[:-1]), replaces=True)

    def detached(self) -> Source:
        return _Rows(self._weight, is_detached=True)

    def shortcut(self, name: str, *operands: object) -> bool:
        if name == "copy" and isinstance(operands[1], Tensor) and operands[1].dim() == 2:
            self.replace(as_listed(operands[1], self._weight))
            return True
        if not isinstance(self.storage, Copy):
            raise InvalidError(
                f"{self.storage}: `{name}` cannot change the weight in place, since most of its "
                "rows do not exist yet; choose their values with `init` and `scale`, set some with "
                "`weight.data[ids] = rows`, and leave a table out of a loop over `parameters()` "
                "with `if parameter.numel()`"
            )
        return False


class _Initial:
    """The rows of ids that a table has not stored."""

    def __init__(self, storage: Storage, padding: Padding | None) -> None:
        self._storage, self._padding = storage, padding

    def __call__(self, ids: Ids) -> Floats:
        rows = self._storage.initial_rows(ids)
        if self._padding:
            rows[ids == self._padding[0]] = 0
        return rows
