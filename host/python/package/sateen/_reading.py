"""Counts the batches that a loop has read but not yet trained, so that no piece ends too early."""

import threading
from collections.abc import Callable
from typing import Protocol

Action = Callable[[], bool]
"""It returns False if it must be tried again after the next batch."""


class Source(Protocol):
    """What is read ahead, and must hear how the reading has ended."""

    _is_over: bool
    _is_dry: bool
    """Whether its loop has been told that there is no more."""

    def _wind_up(self) -> None:
        """Every batch is trained."""

    def _rewind(self) -> None:
        """Some batches will never be trained."""


class _Active(threading.local):
    def __init__(self) -> None:
        self.readers: list[ReadAhead] = []


_active = _Active()


class ReadAhead:
    """A loop enters it while it reads a batch. Such loops can be inside each other."""

    def __init__(self) -> None:
        self.read = self.trained = 0
        self._actions: list[tuple[int, Action]] = []
        self._sources: dict[Source, None] = {}
        """In their order, in which all trainers then wait for each other."""

    def __enter__(self) -> None:
        _active.readers.append(self)

    def __exit__(self, *exception: object) -> None:
        _active.readers.pop()

    @property
    def may_get_more(self) -> bool:
        """Whether a source has run dry only because it could not wait."""
        return any(it._is_dry and not it._is_over for it in self._sources)

    def note_trained(self) -> None:
        """Call it when the program comes back for the batch after the one that it has."""
        self.trained += 1
        for entry in [it for it in self._actions if it[0] <= self.trained]:
            if when_trained(entry[1]):
                self._actions.remove(entry)

    def then(self, action: Action) -> None:
        """Runs `action` once the batches that are read so far are trained."""
        self._actions.append((self.read, action))

    def wind_up(self) -> None:
        """An outer loop knows the sources too, and is the last to end."""
        if not _active.readers:
            # A loop that has stopped early, as under `islice`, has left its pieces unfinished.
            for source in sorted(self._sources, key=lambda it: it._is_dry):
                source._wind_up() if source._is_dry else source._rewind()

    def rewind(self) -> None:
        self._actions.clear()
        while self._sources:
            self._sources.popitem()[0]._rewind()


def _innermost_ahead() -> ReadAhead | None:
    return next((it for it in reversed(_active.readers) if it.read > it.trained), None)


def when_trained(action: Action) -> bool:
    """Runs `action` and gives its result, or leaves it to a loop that is reading ahead."""
    if outer := _innermost_ahead():
        outer.then(action)
        return True
    return action()


def sources() -> list[Source]:
    """Those that the loops around this call have read from, and that are not over."""
    for reader in _active.readers:
        reader._sources = {it: None for it in reader._sources if not it._is_over}
    return [it for reader in _active.readers for it in reader._sources]


def defers(source: Source, action: Action, *, is_mid_step: bool) -> bool:
    """Whether any batch that was read is not yet in a step. `action` then runs once all are."""
    for reader in _active.readers:
        reader._sources[source] = None
    behind = _innermost_ahead() or (is_mid_step and _active.readers and _active.readers[-1])
    if behind:
        behind.then(action)
    return bool(behind)
