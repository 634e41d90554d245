"""Fetches the next batch's rows while the program computes with this one's."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sateen import _arguments, _native
from sateen._errors import InvalidError
from sateen._reading import ReadAhead
from sateen.torch._sessions._served import Served

CHECKED_BATCHES = 8
"""A loader that fills the same tensors again shows that at once."""

Item = TypeVar("Item")
Wanted = tuple[list[Served], list[_arguments.Ids]]

_fetches: weakref.WeakKeyDictionary[object, list["_Fetch"]] = weakref.WeakKeyDictionary()
"""Each collection's, with the oldest first. A copy of the collection has none."""


class _Fetch:
    def __init__(self, owner: object, storages: list[Served], ids: list[_arguments.Ids]) -> None:
        self.storages, self.ids = storages, ids
        self._native: _native.Lookups | None = None
        self._waiting = _fetches.setdefault(owner, [])
        self._waiting.append(self)

    def begin(self) -> _native.Lookups:
        if self._native is None:
            self._native = _native.Lookups(
                [it.table._native for it in self.storages], self.ids, True
            )
            self.storages[0].session.ahead.append(self._native)
        return self._native

    def has(self, ids: list[_arguments.Ids]) -> bool | None:
        """None if the lookup was refused. The plain call then says why."""
        try:
            return self.begin().has(ids)
        except InvalidError:
            return None

    def forget(self) -> None:
        if self in self._waiting:
            self._waiting.remove(self)
            if self._native:
                self.storages[0].session.ahead.remove(self._native)


def started(
    owner: object, storages: list[Served], ids: list[_arguments.Ids]
) -> _native.Lookups | None:
    """The fetch that `owner` has begun for these ids, on its way to being up to date."""
    for fetch in _fetches.get(owner, ()):
        if fetch.storages == storages and fetch.has(ids):
            fetch.forget()
            (native := fetch.begin()).start()
            return native
    return None


def begin(owner: object) -> None:
    """Call it once this batch has its rows, so that later batches do not compete with those."""
    for fetch in _fetches.get(owner, ()):
        fetch.begin()


@dataclass
class _Read(Generic[Item]):
    item: Item
    fetch: _Fetch | None


def look_ahead(
    owner: object, items: Iterable[Item], wanted: Callable[[Item], Wanted | None]
) -> Iterator[Item]:
    reader, source = ReadAhead(), iter(items)
    reads: list[_Read[Item]] = []

    def read(*, is_ahead: bool = True) -> None:
        with reader if is_ahead else nullcontext():
            try:
                item = next(source)
            except StopIteration:
                return
        reader.read += 1
        reads.append(_Read(item, None))
        if own := wanted(item):
            reads[-1].fetch = _Fetch(owner, *own)

    try:
        read()
        while reads:
            if fetch := reads[0].fetch:
                fetch.begin()
            failure = None
            try:
                read()
            except Exception as error:
                # A plain loop would have trained this batch first.
                failure = error
            is_checked = reader.trained < CHECKED_BATCHES
            if (
                fetch
                and is_checked
                and (own := wanted(reads[0].item))
                and fetch.has(own[1]) is False
            ):
                raise InvalidError(
                    "the loader has changed a batch's ids in place as it made the next, so it "
                    "cannot be read ahead; have it give a new batch of new tensors each time"
                )
            yield reads[0].item
            if fetch:
                fetch.forget()
            del reads[0]
            reader.note_trained()
            if failure:
                raise failure
            if not reads and reader.may_get_more:
                # No piece was free while this trainer had any. Now it can wait for one.
                read(is_ahead=False)
        reader.wind_up()
    except BaseException:
        reader.rewind()
        raise
    finally:
        for fetch in (it.fetch for it in reads):
            if fetch:
                fetch.forget()


class Repeatable(Generic[Item]):
    """Looks ahead in each loop over a list or a loader, and is its own iterator for `next`."""

    def __init__(self, items: Any, loop: Callable[[], Iterator[Item]]) -> None:
        self._items, self._loop = items, loop
        self._begun: Iterator[Item] | None = None

    def __iter__(self) -> Iterator[Item]:
        return self._begun or self._loop()

    def __next__(self) -> Item:
        self._begun = iter(self)
        return next(self._begun)

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return True
