"""What `Embedding` and `EmbeddingBag` share: a table as a module with a `weight`."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sateen import _arguments, _native
from sateen._errors import InvalidError
from sateen._job import Init, Job, TableOptions
from sateen._parameters import Table
from sateen._serving._model import Model
from sateen._serving._parameters import ModelTable
from sateen.torch import _loading, _tensors
from sateen.torch._lookups import _call
from sateen.torch._lookups._plan import Feature, Use
from sateen.torch._serving import _export
from sateen.torch._serving._serving import Local, Serving
from sateen.torch._sessions import _modules
from sateen.torch._sessions._served import Served, session_of
from sateen.torch._table._row_tensor import Fetched
from sateen.torch._table._storage import Storage
from sateen.torch._table._weight import Weight
from sateen.torch._tensors import Ids

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Self = TypeVar("_Self", bound="Rows")


class Rows(nn.Module):
    padding_idx: int | None
    weight: Tensor
    """It stands for the table among `parameters()`, and its `grad` for the rows' gradients."""

    def __init__(
        self,
        job: Job | Model,
        name: str,
        embedding_dim: int,
        *,
        optimizer: str = "default",
        init: Init = "normal",
        scale: float = 0.01,
        padding_idx: int | None = None,
        freeze: bool = False,
        sparse: bool = False,
        **options: "Unpack[TableOptions]",
    ) -> None:
        # The base class in PyTorch would make a matrix. `sparse` has no effect, and DDP reads it.
        nn.Module.__init__(self)
        vars(self).update(max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False)
        self.padding_idx = None
        if padding_idx is not None:
            self.padding_idx = _arguments.signed_id(padding_idx, "padding_idx")
        storage: Storage
        if isinstance(job, Model):
            storage = Local(Serving.of(job), job.table(name, embedding_dim, **options))
        else:
            session = session_of(job)
            table = job.table(name, embedding_dim, optimizer, init, scale=scale, **options)
            storage = Served(session, table)
        padding = None
        if self.padding_idx is not None:
            unstored = torch.from_numpy(storage.initial_rows(np.array([self.padding_idx]))[0])
            transfer = getattr(torch, options.get("transfer", "float32"))
            padding = self.padding_idx, _tensors.floats(unstored.to(transfer))
        like = torch.empty(0)
        if like.is_meta and isinstance(storage, Local):
            # The dense weights come to the CPU too.
            like = torch.empty(0, device="cpu")
        weight = Weight(storage, like, not freeze, padding)
        self.weight = weight
        if isinstance(storage, Local):
            storage.serving.adopt(self)
        else:
            weight.on_gradient = session.note_gradient

    @classmethod
    def from_pretrained(
        cls: type[_Self],
        job: Job | Model,
        name: str,
        embeddings: Tensor,
        freeze: bool = True,
        **named: Any,
    ) -> _Self:
        """Gives the ids 0, 1, 2 and on these rows, unless the table has theirs already."""
        if not isinstance(embeddings, Tensor) or embeddings.dim() != 2:
            raise _arguments.unexpected("`embeddings` to be a matrix", embeddings)
        if (named.get("padding_idx") or 0) < 0:
            named["padding_idx"] += len(embeddings)
        module = cls(job, name, embeddings.shape[1], freeze=freeze, **named)
        module.load_state_dict({"weight": embeddings})
        return module

    @property
    def table(self) -> Table | ModelTable:
        """The job's table. A copy of the module has none."""
        if not isinstance(storage := self._weight.home, Served | Local):
            raise AttributeError("table")
        return storage.table

    @property
    def embedding_dim(self) -> int:
        return self._weight.home.dim

    @property
    def num_embeddings(self) -> int:
        """Only a table whose stored ids are 0, 1, 2 and on has such a number."""
        return self._weight.detach().T.shape[1]

    @property
    def freeze(self) -> bool:
        """The opposite of `weight.requires_grad`."""
        return not self._weight.requires_grad

    @freeze.setter
    def freeze(self, freeze: bool) -> None:
        self._weight.requires_grad_(not freeze)

    @_tensors.uncompiled
    def prefetch(self, ids: Tensor) -> None:
        """Starts to pull rows, for a call with equal ids in this step or the next."""
        flat = self._ids(ids)
        if isinstance(storage := self._weight.home, Served):
            storage.prefetch(flat.copy())

    @property
    def _weight(self) -> Weight:
        weight = self._parameters.get("weight")
        if type(weight) is not Weight:
            raise InvalidError(
                "this embedding's rows are a table, so nothing can take the place of its `weight`; "
                "apply the function to its output, or work on a plain model from `load_export`"
            )
        return weight

    def _ids(self, ids: object) -> Ids:
        storage = self._weight.home
        self._check_call(storage)
        return _tensors.ids(ids, storage, storage.dim, copy=False)

    def _use(self) -> Use:
        weight = self._weight
        self._check_call(weight.home)
        return Use(weight, vars(self).get("mode"), self.padding_idx, self.training)

    def _check_call(self, storage: Storage) -> None:
        if self.max_norm is not None or self.scale_grad_by_freq:
            raise InvalidError(
                f"{storage} has no `max_norm` or `scale_grad_by_freq`; apply `renorm` to its "
                "output, or a hook to its weight's gradient"
            )
        if torch._C._is_tracing():
            raise InvalidError(
                f"{storage}: a trace would hold only this batch's rows; trace a plain model from "
                "`load_export`"
            )

    def _look_up(self, feature: Feature, ids: Tensor) -> Tensor:
        return _call.look_up([self._use()], [feature], ids.device, _prefetched)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Another embedding's weight ties the two. A plain parameter gives the table rows."""
        own = self._parameters.get(name)
        if type(own) is Weight and param is not None and type(param) is not Weight:
            if (
                any(it is param for root in _modules.roots() for it in root.parameters())
                and param.requires_grad
            ):
                raise InvalidError(
                    f"{own.home} cannot be tied to another module's parameter; give that module "
                    "the embedding's `weight`, or copy the values with `weight.data.copy_`"
                )
            own.detach().copy_(param)
            own.requires_grad_(param.requires_grad)
        else:
            super().register_parameter(name, param)

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        moved = self._weight.moved(fn)
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        finally:
            self._parameters["weight"] = moved

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = self._weight
        ids, rows = weight.home.stored()
        tensor = torch.from_numpy(rows)
        if isinstance(weight.home, Served):
            tensor = fetched = tensor.as_subclass(Fetched)
            fetched.origin = weakref.ref(weight.home)
        destination[f"{prefix}weight"] = tensor
        destination[f"{prefix}ids"] = torch.from_numpy(ids)
        about = getattr(destination, "_metadata", {}).get(prefix[:-1])
        if about is not None and isinstance(weight.home, Served):
            about[_loading.RUN] = weight.home.session.job._native.run_id()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *others: Any,
    ) -> None:
        # PyTorch gives each module a dict of its own, so the caller's keeps its keys.
        key, missing = f"{prefix}weight", list[str]()
        _export.widen(state_dict, prefix)
        own = {it: state_dict.pop(it) for it in (key, f"{prefix}ids") if it in state_dict}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, *others)
        is_loaded = _loading.load(self, self._weight, prefix, own, local_metadata)
        missing_keys += [it for it in missing if it != key or not is_loaded]

    def extra_repr(self) -> str:
        storage = self._weight.home
        return f"{storage.name!r}, {storage.dim}"


def _prefetched(storages: list[Served], ids: list[_arguments.Ids]) -> _native.Lookups | None:
    return storages[0].take_prefetch(ids[0].view(np.int64))
