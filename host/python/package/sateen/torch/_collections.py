"""Many tables as one module, which looks them all up in one round trip."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from sateen import _arguments
from sateen._errors import InvalidError
from sateen._job import Job, TableOptions
from sateen._serving._model import Model
from sateen.torch import _tensors
from sateen.torch._embedding import Embedding, EmbeddingBag
from sateen.torch._lookups import _ahead, _call, _features, _plan
from sateen.torch._lookups._ahead import Item
from sateen.torch._rows import Rows
from sateen.torch._serving._serving import Local
from sateen.torch._sessions import _modules
from sateen.torch._sessions._served import Served

Tables = Mapping[str, int | Mapping[str, Any]]

_OPTIONS = {"dim", "optimizer", "init", "scale", "padding_idx", "freeze", "sparse"}
_OPTIONS |= TableOptions.__optional_keys__


class Keyed:
    """A collection's result, which has a tensor for each feature in the order given."""

    def __init__(self, values: Tensor, shapes: dict[str, tuple[int, ...]], usual: list[str]):
        self._values, self._shapes = values, shapes
        self._usual = usual
        """The order in which these features were first given."""
        self._parts: dict[str, Tensor] | None = None

    def values(self) -> Tensor:
        """All features side by side, as `[batch, all widths]`."""
        if not self._is_side_by_side():
            shapes = ", ".join(f"`{name}` {shape}" for name, shape in self._shapes.items())
            raise InvalidError(f"features of different lengths cannot lie side by side: {shapes}")
        if self._usual != list(self._shapes):
            warnings.warn(
                f"these features came as {self._usual} before, and now as {self.keys()}, so "
                "`values()` has its columns in another order",
                stacklevel=2,
            )
        return self._values

    def keys(self) -> list[str]:
        return list(self._shapes)

    def length_per_key(self) -> list[int]:
        """Each feature's width."""
        return [shape[-1] for shape in self._shapes.values()]

    def to_dict(self) -> dict[str, Tensor]:
        if self._parts is None:
            # One split has one backward pass, where each slice would fill a whole gradient.
            shapes = self._shapes.values()
            sizes = [it[-1] if self._is_side_by_side() else math.prod(it) for it in shapes]
            parts = zip(self._values.split_with_sizes(sizes, -1), shapes, strict=True)
            self._parts = dict(zip(self._shapes, (it.view(own) for it, own in parts), strict=True))
        return dict(self._parts)

    def items(self) -> Iterable[tuple[str, Tensor]]:
        return self.to_dict().items()

    def __getitem__(self, name: str) -> Tensor:
        return (self._parts or self.to_dict())[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __repr__(self) -> str:
        return f"Keyed({self._shapes})"

    def _is_side_by_side(self) -> bool:
        return len({shape[:-1] for shape in self._shapes.values()}) == 1


class _Collection(nn.Module):
    def __init__(
        self,
        make: Callable[..., Rows],
        tables: Tables,
        features: Mapping[str, str] | None,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping) or not tables:
            raise _arguments.unexpected("`tables` to be a dict from names to widths", tables)
        if not isinstance(features or {}, Mapping):
            raise _arguments.unexpected("`features` to be a dict from names to tables", features)
        self._keys = {it: _arguments.text(it, "name").replace(".", "_") for it in tables}
        """Each table's name among the modules, where a dot would mean a module inside another."""
        if len(set(self._keys.values())) < len(tables):
            raise InvalidError("two tables' names differ only in a dot and an underscore")
        self._tables = {**{it: it for it in tables}, **(features or {})}
        """Each feature's table."""
        self._orders: dict[frozenset[str], list[str]] = {}
        for feature, table in self._tables.items():
            if feature in tables and table != feature:
                raise InvalidError(f"feature `{feature}` is a table, so it cannot use `{table}`")
            if _arguments.text(table, f"features[{feature!r}]") not in tables:
                known = ", ".join(f"`{it}`" for it in tables)
                raise InvalidError(f"feature `{feature}`: there is no table `{table}`, but {known}")
        own = {name: it if isinstance(it, Mapping) else {"dim": it} for name, it in tables.items()}
        if lacking := [name for name, it in own.items() if "dim" not in it]:
            raise InvalidError(f'table `{lacking[0]}`: its options lack "dim"')
        allowed = _OPTIONS | ({"mode"} if isinstance(self, EmbeddingBagCollection) else set())
        for name, given in own.items():
            if unknown := {*options, *given} - allowed:
                raise InvalidError(f"table `{name}`: there is no option `{min(unknown)}`")
        for name, given in own.items():
            chosen = {**options, **given}
            # `add_module` would refuse a table with the name of an attribute, such as `type`.
            self._modules[self._keys[name]] = make(name, chosen.pop("dim"), **chosen)
        _modules.note(self)
        if isinstance(storage := self[next(iter(self))]._weight.home, Local):
            storage.serving.adopt(self)

    def __getitem__(self, table: str) -> Rows:
        """The module of one table, which has its `weight` and its `table`."""
        module = self._modules[self._keys[table]]
        if not isinstance(module, Rows):
            raise InvalidError(
                f"table `{table}`: a collection cannot use a {type(module).__name__}"
            )
        return module

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    @_tensors.uncompiled
    def forward(self, features: Any) -> Keyed:
        batch = self._read(features)
        modules = [self[it] for it in batch.tables]
        uses = [it._use() for it in modules]
        if any(it._forward_hooks or it._forward_pre_hooks for it in modules):
            unused = "a collection does not call its tables' modules, so their hooks never run"
            warnings.warn(f"{unused}; register them on the collection", stacklevel=1)
        shapes = {}
        for name, feature in zip(batch.names, batch.features, strict=True):
            use, first = uses[feature.table], batch.features[0]
            shapes[name] = (*feature.shape, use.weight.home.dim)
            if feature.weights is not None and use.mode != "sum":
                raise InvalidError(f'feature `{name}`: weights need a bag with the mode "sum"')
            if use.mode and feature.shape != first.shape:
                raise InvalidError(
                    f"feature `{name}` has {feature.shape[0]} samples, but `{batch.names[0]}` has "
                    f"{first.shape[0]}"
                )
        values = _call.look_up(uses, batch.features, batch.device, partial(_ahead.started, self))
        _ahead.begin(self)
        return Keyed(values, shapes, self._orders.setdefault(frozenset(shapes), batch.names))

    def lookahead(
        self, batches: Iterable[Item], features: Callable[[Item], Any] = lambda batch: batch
    ) -> Iterator[Item]:
        """Gives the batches, and fetches each one's rows while the one before is computed.

        `features` gives what this module will be called with. In sync mode, the results are those
        of a plain loop, bit for bit.
        """

        def wanted(item: Item) -> _ahead.Wanted | None:
            given = features(item)
            if given is item and isinstance(item, tuple | list):
                raise InvalidError(
                    "give `lookahead` a function from a batch to its features, such as "
                    "`lambda batch: batch[0]`"
                )
            batch = self._read(given)
            storages = [self[it]._weight.home for it in batch.tables]
            served = [it for it in storages if isinstance(it, Served)]
            ids = _plan.ids_by_table(len(storages), batch.features)
            return (served, ids) if len(served) == len(storages) else None

        if not callable(features):
            raise _arguments.unexpected("`features` to be a function of a batch", features)
        loop = partial(_ahead.look_ahead, self, batches, wanted)
        return loop() if isinstance(batches, Iterator) else _ahead.Repeatable(batches, loop)

    def _read(self, features: Any) -> _features.Batch:
        pools = isinstance(self, EmbeddingBagCollection)
        return _features.read(features, self._tables, pools=pools)


class EmbeddingBagCollection(_Collection):
    """An `EmbeddingBag` for each of `tables`, which has their widths by their names.

    A table can have a dict in place of its width, with "dim" and options of its own. `options` are
    for all tables. Each table is a feature, and `features` names the tables of further ones.

    A call takes a KeyedJaggedTensor, or a dict that has for each feature ids of shape `(batch,)` or
    `(batch, n)`, `(ids, lengths)`, or `(ids, lengths, weights)`.
    """

    def __init__(
        self,
        job: Job | Model,
        tables: Tables,
        features: Mapping[str, str] | None = None,
        *,
        mode: Literal["sum", "mean", "max"] = "sum",
        **options: Any,
    ) -> None:
        super().__init__(partial(EmbeddingBag, job), tables, features, {"mode": mode, **options})


class EmbeddingCollection(_Collection):
    """As `EmbeddingBagCollection`, with an `Embedding` for each table, so each id gives a row."""

    def __init__(
        self,
        job: Job | Model,
        tables: Tables,
        features: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(partial(Embedding, job), tables, features, options)
