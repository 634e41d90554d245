"""Ranges of records, handed out on demand."""

from collections.abc import Iterator

from sateen import _native
from sateen._parameters import Remote
from sateen._steps import Steps


class Pieces(Remote, Iterator[range]):
    """The pieces that this trainer gets, from `Job.pieces`.

    After an interrupted wait, `next` goes on waiting. A piece that the trainer has not moved on
    from, as after a `break`, is the first of its next `Job.pieces` with that name.
    """

    def __init__(self, native: _native.Pieces, name: str, steps: Steps) -> None:
        self._native, self._name, self._steps = native, name, steps
        self._given = 0
        self._asked_in: int | None = -1
        """The step in which it began to ask for the next piece. An earlier loop may have waited."""
        self.epoch = 0
        """Of the latest piece, from 0. It goes back for a piece that another trainer has left."""

    def __next__(self) -> range:
        job, companion = self._steps.native, self._steps.companion
        if companion:
            companion.settle()
        if self._asked_in is None:
            self._asked_in = job.current_step()
        piece = self._native.take(self._given)
        if companion and (piece is None or job.current_step() != self._asked_in):
            companion.pull()
        if piece is None:
            raise StopIteration
        self.epoch, self._asked_in, records = piece[0], None, range(*piece[1:])
        self._given += 1
        return records

    def __repr__(self) -> str:
        return f"pieces `{self._name}`"
