"""A tensor with a row for every id: a table's weight, its gradient, and what is computed of them.

To PyTorch's C++ code, such a tensor has no rows, so DDP and the like have nothing to do with it.
Python's calls arrive in `__torch_function__`, which runs them on the rows that they need.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from sateen._errors import InvalidError
from sateen.torch import _tensors
from sateen.torch._table import _reach
from sateen.torch._table._listed import NO_IDS, Held, Listed, Source
from sateen.torch._table._reach import Reach
from sateen.torch._table._storage import Storage
from sateen.torch._tensors import Ids

_Function = Callable[..., Any]
_VIEWS = ("T", "mT", "H", "mH", "real")


class RowTensor(Tensor):
    _source: Source

    @staticmethod
    def of(source: Source, like: Tensor) -> "RowTensor":
        """With the type, the device and the rows' shape of `like`."""
        tensor = Tensor._make_subclass(RowTensor, like.new_empty((0, *like.shape[1:])))
        tensor._source = source
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: _Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        named, called = kwargs or {}, func.__name__
        if called in ("__get__", "__set__", "__delete__"):
            attribute = func.__self__.__name__  # type: ignore[attr-defined]
            if attribute == "data" and called == "__set__":
                return args[0]._source.replace(as_listed(args[1], args[0]))
            if attribute != "data" and attribute not in _VIEWS:
                return _undispatched(func, args, named)
            called = "detach" if attribute == "data" else attribute
        name, is_in_place = _reach.plain(called)

        if name in _reach.METADATA or (name == "type" and len(args) + len(named) == 1):
            return _undispatched(func, args, named)
        if name in ("to", "type_as"):
            args = [args[0], *tree_map_only(RowTensor, lambda it: it.new_empty(0), list(args[1:]))]
            if not isinstance(args[0], RowTensor):
                return _undispatched(func, args, named)
        if name == "detach":
            return args[0] if is_in_place else RowTensor.of(args[0]._source.detached(), args[0])
        if name in ("getitem", "setitem"):
            return _index(func, *args)
        if name == "embedding" and named.get("padding_idx") is named.get("max_norm") is None:
            return args[1][args[0]]
        if name == "grad":
            raise InvalidError(
                "`torch.autograd.grad` cannot take a table's weight; leave it out, or call "
                "`backward` and read its `grad`"
            )
        if "_foreach_" in called:
            return _for_each(func, name, is_in_place, args, named)
        return _run(func, name, is_in_place, args, named)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a tensor with a row for each id of {self._source.storage}"

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: object) -> Any:
        raise InvalidError(f"{self} cannot be pickled; save the module, or its `state_dict()`")


class Fetched(Tensor):
    """Rows that were copied from a table, where PyTorch gives a view. A change would be lost."""

    origin: "weakref.ref[Storage] | None" = None
    """Set for the rows in a `state_dict`."""

    @classmethod
    def __torch_function__(
        cls,
        func: _Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, is_in_place = _reach.plain(func.__name__)
        leaves = tree_flatten((args, kwargs))[0]
        changed = (kwargs or {}).get("out", leaves[0] if is_in_place or name == "setitem" else None)
        if isinstance(changed, Fetched) and name != "requires_grad":
            _refuse_view()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            return _guarded(result, [it for it in leaves if isinstance(it, Fetched)])

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _undispatched(Tensor.detach, [self], {}).__reduce_ex__(protocol)


class _FetchedColumns(Held):
    """As `Fetched`, for a view that has every row."""

    is_fetched = True

    def shortcut(self, name: str, *operands: object) -> NoReturn:
        _refuse_view()


def _refuse_view() -> NoReturn:
    raise InvalidError(
        "a change to a view of a table's weight would not reach the table; write "
        "`weight.data[ids] = rows`, or `clone()` the tensor first"
    )


def _shares(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    if tensor.layout != torch.strided or not (others and tensor.numel()):
        return False
    memory = tensor.untyped_storage().data_ptr()
    return any(memory == it.untyped_storage().data_ptr() for it in others)


def _guarded(result: Any, fetched: Sequence[Tensor]) -> Any:
    """`result`, with each view of `fetched` made read-only."""
    if isinstance(result, np.ndarray) and result.base is not None and fetched:
        result.flags.writeable = False
    return tree_map_only(
        Tensor, lambda it: it.as_subclass(Fetched) if _shares(it, fetched) else it, result
    )


def _undispatched(function: _Function, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **named)


def as_listed(value: object, owner: RowTensor) -> Listed:
    """A copy of `value` for `owner`. A plain tensor's rows have the ids 0, 1, 2 and on."""
    if not isinstance(value, Tensor) or value.shape[1:] != owner.shape[1:] or not value.dim():
        shape = ", ".join(["n", *map(str, owner.shape[1:])])
        raise InvalidError(f"{owner._source.storage}: expected a tensor of shape ({shape})")
    value = value.detach()
    if isinstance(value, RowTensor):
        listed = value._source.read(value._source.ids())
        return Listed(listed.ids, listed.values.to(owner, copy=True), listed.others)
    if not len(value):
        _refuse_shape(owner._source.storage)
    rows = value.to_dense().to(owner)
    return Listed(np.arange(len(rows)), torch.cat([rows, torch.zeros_like(rows[:1])]))


def _refuse_shape(storage: Storage) -> NoReturn:
    raise InvalidError(
        f"{storage} has no fixed number of rows, so a tensor that was made from its `shape` is "
        "empty; use a function such as `torch.zeros_like` or `torch.randn_like`"
    )


def _for_each(
    function: _Function,
    name: str,
    is_in_place: bool,
    arguments: Sequence[Any],
    named: Mapping[str, Any],
) -> Any:
    """Runs an operation on lists of tensors, for one place in the lists at a time."""
    is_list = [isinstance(it, list | tuple) for it in arguments]

    def once(*own: Any, **named: Any) -> Any:
        listed = ([it] if was else it for it, was in zip(own, is_list, strict=True))
        results = function(*listed, **named)
        return results and results[0]

    results = []
    for place in range(len(arguments[0])):
        own = [it[place] if was else it for it, was in zip(arguments, is_list, strict=True)]
        if any(isinstance(it, RowTensor) for it in own):
            results.append(_run(once, name, is_in_place, own, named))
        else:
            results.append(once(*own, **named))
    return tuple(results)


def _run(
    function: _Function,
    name: str,
    is_in_place: bool,
    arguments: Sequence[Any],
    named: Mapping[str, Any],
    reach: Reach | None = None,
) -> Any:
    leaves, structure = tree_flatten((tuple(arguments), dict(named)))
    sources = [it._source for it in leaves if isinstance(it, RowTensor)]
    changed = named.get("out", leaves[0] if is_in_place else None)
    if isinstance(changed, RowTensor) and changed._source.shortcut(name, *leaves):
        return changed

    storage, rank = sources[0].storage, next(it for it in leaves if isinstance(it, RowTensor)).dim()
    reach = reach or _reach.reach(name, arguments, named, rank)
    is_changing_plain = isinstance(changed, Tensor) and not isinstance(changed, RowTensor)
    if is_changing_plain or not (name in _reach.COPIES or _fit(leaves, rank, storage)):
        reach = Reach.NUMBERED
    read = _read(sources, reach, name)

    # A table is its stored rows, unless all the others are known to be alike.
    is_alike = not any(it.others for it in read)
    has_others = reach in (Reach.NOTHING, Reach.EACH_ROW, Reach.RANDOM)
    has_others |= is_alike and reach in (Reach.SUM, Reach.EXTREME)
    has_others &= reach is not Reach.SUM or not read[0].values[-1].any()
    values = iter([it.values if has_others else it.values[:-1] for it in read])
    plain = [next(values) if isinstance(it, RowTensor) else it for it in leaves]
    arguments, named = tree_unflatten(plain, structure)
    result = function(*arguments, **named)

    others = None if is_alike or reach in (Reach.NOTHING, Reach.RANDOM) else sources[0].unknown_rows
    if isinstance(changed, RowTensor):
        own = read[[id(it) for it in leaves if isinstance(it, RowTensor)].index(id(changed))]
        changed._source.write(Listed(own.ids, own.values, others))
        return changed
    fetched = [it.values for it, of in zip(read, sources, strict=True) if of.is_fetched]
    if reach not in (Reach.NOTHING, Reach.EACH_ROW, Reach.RANDOM):
        return _guarded(result, fetched)
    if result is read[0].values:
        return leaves[0]

    def wrapped(rows: Tensor) -> RowTensor:
        listed = Listed(read[0].ids, rows, read[0].others if name in _reach.COPIES else others)
        kind = _FetchedColumns if _shares(rows, fetched) else Held
        return RowTensor.of(kind(storage, listed), rows)

    return tree_map_only(Tensor, wrapped, result)


def _fit(leaves: Sequence[Any], rank: int, storage: Storage) -> bool:
    """Whether all operands have the table's rows, or are the same for each row."""
    fit = True
    for operand in leaves:
        if isinstance(operand, RowTensor):
            fit &= operand.dim() == rank
        elif isinstance(operand, Tensor) and operand.dim() >= rank:
            if not len(operand):
                _refuse_shape(storage)
            fit &= operand.dim() == rank and len(operand) == 1
    return fit


def _read(sources: Sequence[Source], reach: Reach, name: str) -> list[Listed]:
    """The values of each source, all with the same ids."""
    if reach is Reach.NOTHING:
        return [Listed(NO_IDS, it.read(NO_IDS).values[-1:].detach()) for it in sources]
    ids, storage = reduce(np.union1d, (it.ids() for it in sources)), sources[0].storage
    needs_stored = reach in (Reach.RANDOM, Reach.STORED, Reach.NUMBERED)
    if reach is Reach.SUM and not sources[0].is_fetched:
        first = sources[0].read(ids)
        needs_stored = not first.others and bool(first.values[-1].any())
    if needs_stored:
        ids = np.union1d(ids, storage.stored_ids())
    if reach is Reach.NUMBERED and not (len(ids) and ids[0] == 0 and ids[-1] == len(ids) - 1):
        raise InvalidError(
            f"{storage}: `{name}` takes rows by their places here, but the stored ids are not "
            "0, 1, 2 and on; index the tensor with the ids that you want, or read `table.scan()`"
        )
    return [it.read(ids) for it in sources]


def _index(function: _Function, tensor: Tensor, index: Any, *value: Any) -> Any:
    """`tensor[index]`, or `tensor[index] = value`. The first index is an id."""
    head, *rest = index if isinstance(index, tuple) and index else (index,)
    arguments, name = (tensor, index, *value), "indexing"
    if not isinstance(tensor, RowTensor):
        return _run(function, name, bool(value), arguments, {}, Reach.NUMBERED)
    if isinstance(head, RowTensor):
        is_scalar = bool(value) and not (isinstance(value[0], Tensor) and value[0].dim())
        reach = Reach.EACH_ROW if is_scalar else Reach.STORED
        return _run(function, name, bool(value), arguments, {}, reach)
    if (head is Ellipsis and len(rest) < tensor.dim()) or _is_all(head):
        if value and not rest:
            return tensor.copy_(value[0] if isinstance(value[0], Tensor) else torch.tensor(*value))
        is_by_row = not any(isinstance(it, Tensor | list) for it in rest)
        reach = Reach.EACH_ROW if is_by_row else Reach.NUMBERED
        return _run(function, name, bool(value), arguments, {}, reach)
    source = tensor._source
    ids = _ids_of(head, source.storage)
    if ids is None or any(isinstance(it, RowTensor) for it in value):
        return _run(function, name, bool(value), arguments, {}, Reach.NUMBERED)

    listed = source.read(np.unique(ids))
    places: Any = np.searchsorted(listed.ids, ids)
    if isinstance(head, slice):
        # The ids are in a row, and so are their places. A slice gives a view, as in PyTorch.
        places = slice(places[0], places[-1] + 1)
    else:
        places = torch.from_numpy(places) if ids.ndim else int(places)
    if not value:
        return _guarded(listed.values[(places, *rest)], [listed.values] * source.is_fetched)
    listed.values[(places, *rest)] = value[0]
    source.write(listed)
    return None


def _is_all(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _ids_of(index: Any, storage: Storage) -> Ids | None:
    """None for an index that counts from the end, or is a mask."""
    if isinstance(index, slice):
        start, stop = index.start or 0, index.stop or 0
        if index.step not in (None, 1) or not 0 <= start < stop:
            return None
        storage.check_copy(stop - start)
        return np.arange(start, stop)
    if not isinstance(index, Tensor | np.ndarray | np.integer | list | range | int):
        return None
    asked = torch.as_tensor(index)
    if asked.dtype == torch.bool or (isinstance(index, int) and index < 0):
        return None
    return _tensors.ids(asked, storage).reshape(asked.shape)
