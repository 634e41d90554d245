"""Ranges of records, handed out on demand."""

import sys
import traceback
from collections.abc import Iterator
from functools import partial

from sateen import _native, _reading
from sateen._errors import FailedError, InvalidError
from sateen._parameters import Remote
from sateen._steps import Steps

_MOST_ACCUMULATED = 1024
"""A loop that has gradients from more pieces, and takes no step, is not training."""


class Pieces(Remote, Iterator[range]):
    """The pieces that this trainer gets, from `Job.pieces`.

    After an interrupted wait, `next` goes on waiting. A piece that the trainer has not moved on
    from, as after a `break`, is the first of its next `Job.pieces` with that name.
    """

    def __init__(
        self, native: _native.Pieces, cut: tuple[str, int, int], epochs: int, steps: Steps
    ) -> None:
        self._native, self._epochs, self._steps = native, epochs, steps
        self._cut = cut
        """The name, and the numbers of records in all and in a piece."""
        self._is_dry = False
        self._given = 0
        self._progress = 0
        """The companion's, when the latest piece was given."""
        self._accumulated = 0
        """The pieces that the next step is to finish."""
        self._asked_in: int | None = -1
        """The step in which it began to ask for the next piece. An earlier loop may have waited."""
        self.epoch = 0
        """Of the latest piece, from 0. It goes back for a piece that another trainer has left."""
        self._is_over = False
        """Whether every piece is finished, or this trainer is leaving."""

    def __next__(self) -> range:
        if _is_read_for_workers():
            raise InvalidError(
                f"{self}: a DataLoader with workers reads ahead, and would finish pieces before "
                "they are trained; use `sateen.torch.PieceLoader`"
            )
        piece = self._take()
        self._is_dry = piece is None
        if piece is None:
            raise StopIteration
        return piece

    def _take(self) -> range | None:
        """For a loop that reads ahead, None can mean that no piece is free just now."""
        job, companion = self._steps.native, self._steps.companion
        if companion:
            companion.settle()
        if self._is_over:
            return None
        if not self._given:
            self._succeed()
        is_new_request = self._asked_in is None
        if is_new_request:
            self._asked_in = job.current_step()
        finish = partial(self._finish, self._given)
        is_ahead = _reading.defers(self, finish, is_mid_step=self._is_mid_step)
        piece = None
        if is_new_request and not is_ahead and self._holds_gradient:
            piece = self._take_mid_step()
        piece = piece or self._native.take(self._given, is_ahead)
        self._is_over |= piece is None and not is_ahead
        if companion and (self._is_over or job.current_step() != self._asked_in):
            companion.pull()
        if piece is None:
            self._asked_in = None
            return None
        self.epoch, self._asked_in, records = piece[0], None, range(*piece[1:])
        self._given += 1
        self._progress = companion.progress if companion else 0
        return records

    @property
    def _holds_gradient(self) -> bool:
        """Whether PyTorch has a gradient from these pieces that no step has taken."""
        if self in self._steps.after_next:
            return self._accumulated < _MOST_ACCUMULATED
        companion = self._steps.companion
        return bool(companion and companion.is_mid_step and companion.progress != self._progress)

    def _take_mid_step(self) -> tuple[int, int, int] | None:
        """A piece that is free now. Only a step finishes the last, whose gradient is still here."""
        if piece := self._native.take_mid_step(self._given):
            due = self._steps.after_next
            self._accumulated = self._accumulated + 1 if self in due else 1
            due[self] = partial(self._native.finish, self._given)
        return piece

    def _succeed(self) -> None:
        """Goes on from an earlier loop over these pieces, whose last ones are not yet trained."""
        due = self._steps.after_next
        for broken in due:
            if isinstance(broken, Pieces) and broken._cut == self._cut and not broken._is_over:
                # Only the piece at which it broke comes again, since the others have a gradient.
                self._native, self._given = broken._native, broken._given - 1
                self._accumulated, due[self] = broken._accumulated, due.pop(broken)
                self._native.set_epochs(self._epochs)
                return
        for it in _reading.sources():
            if isinstance(it, Pieces) and it is not self and it._is_dry and it._cut == self._cut:
                self._native, self._given, it._is_over = it._native, it._given, True
                self._native.set_epochs(self._epochs)
                return

    @property
    def _is_mid_step(self) -> bool:
        return self._steps.companion is not None and self._steps.companion.is_mid_step

    def _finish(self, count: int) -> bool:
        if self._steps.companion:
            self._steps.companion.settle()
        if is_due := not self._is_mid_step:
            self._native.finish(count)
        return is_due

    def _wind_up(self) -> None:
        """Finishes the pieces that a loop has read ahead, and waits for the other trainers'."""
        if (piece := self._take()) is not None:
            raise FailedError(
                f"{self}: another trainer has left {piece}, but the iterator that "
                "`lookahead` reads has ended; this trainer gets it after a restart, and would go "
                "on at once with a `sateen.torch.PieceLoader`"
            )

    def _rewind(self) -> None:
        """Has the pieces that are not finished come again."""
        if not self._is_over:
            self._native.rewind()

    def __repr__(self) -> str:
        return f"pieces `{self._cut[0]}`"


def _is_read_for_workers() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(it.f_code.co_name == "_try_put_index" for it in frames)
