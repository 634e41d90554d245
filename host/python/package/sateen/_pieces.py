"""Ranges of records, handed out on demand."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from sateen import _native
from sateen._parameters import Remote


class Mirror(Protocol):
    """It keeps a copy of parameters, which falls behind while its trainer waits for a piece."""

    def pull(self) -> None: ...


class Pieces(Remote, Iterator[range]):
    """The pieces that this trainer gets, from `Job.pieces`.

    After an interrupted wait, `next` goes on waiting. A piece that the trainer has not moved on
    from, as after a `break`, is the first of its next `Job.pieces` with that name.
    """

    def __init__(
        self, native: _native.Pieces, name: str, job: _native.Job, mirrors: Iterable[Mirror]
    ) -> None:
        self._native, self._name, self._job, self._mirrors = native, name, job, mirrors
        self._given = 0
        self._asked_in: int | None = -1
        """The step in which it began to ask for the next piece. An earlier loop may have waited."""
        self.epoch = 0
        """Of the latest piece, from 0. It goes back for a piece that another trainer has left."""

    def __next__(self) -> range:
        if self._asked_in is None:
            self._asked_in = self._job.current_step()
        piece = self._native.take(self._given)
        if piece is None or self._job.current_step() != self._asked_in:
            for mirror in list(self._mirrors):
                mirror.pull()
        if piece is None:
            raise StopIteration
        self.epoch, self._asked_in, records = piece[0], None, range(*piece[1:])
        self._given += 1
        return records

    def __repr__(self) -> str:
        return f"pieces `{self._name}`"
