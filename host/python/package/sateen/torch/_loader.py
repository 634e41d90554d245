"""A DataLoader for a job's pieces."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from sateen import _arguments
from sateen._errors import InvalidError
from sateen._job import Job
from sateen._pieces import Pieces
from sateen._reading import ReadAhead, when_trained

BATCHES_A_PIECE = 16


class PieceLoader:
    """Gives this trainer batches of `dataset`, which all trainers share by the pieces `name`.

    Workers may read ahead: a piece is finished only once its last batch is trained. A piece
    has `piece` records, and no batch spans two. `shuffle` mixes the records within each piece.
    `options` are those of a `DataLoader`, such as `num_workers` and `collate_fn`.

    A loop over it makes `epochs` passes, and the next loop over that name as many more. After a
    `break`, the next loop goes on with the batch at which that came.
    """

    def __init__(
        self,
        job: Job,
        dataset: Dataset[Any],
        batch_size: int = 1,
        *,
        name: str = "train",
        piece: int | None = None,
        epochs: int = 1,
        shuffle: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(job, Job):
            raise _arguments.unexpected("the job from `sateen.connect()`", job)
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise _arguments.unexpected("a dataset with a length, and records by number", dataset)
        unfit = options.keys() & {"sampler", "batch_sampler", "drop_last"}
        if unfit := unfit or (set() if options.get("in_order", True) else {"in_order"}):
            raise InvalidError(f"the pieces decide the batches, so leave out `{min(unfit)}`")
        self.dataset, self.batch_size = dataset, _arguments.whole(batch_size, "batch_size", 1)
        self.epoch = 0
        """Of the latest batch, from 0."""
        self._job, self._name, self._size = job, _arguments.text(name, "name"), len(dataset)
        piece = BATCHES_A_PIECE * self.batch_size if piece is None else piece
        self._piece = _arguments.whole(piece, "piece", 1)
        self._epochs = _arguments.whole(epochs, "epochs")
        self._shuffles = shuffle
        self._sampler = _Sampler()
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, **options)

    def __iter__(self) -> Iterator[Any]:
        progress = _progress.setdefault(self._job, {}).setdefault(self._name, _Progress())
        passes = progress.passes + self._epochs
        pieces = self._job.pieces(self._name, self._size, self._piece, passes)
        return _Loop(self, pieces, progress, passes)

    def __len__(self) -> int:
        """The batches of one loop, of all trainers together."""
        pieces, rest = divmod(self._size, self._piece)
        batches = [-(-it // self.batch_size) for it in (self._piece, rest)]
        return self._epochs * (pieces * batches[0] + batches[1])


@dataclass
class _Progress:
    """How far this process has come with the pieces of one name, by any loader."""

    passes: int = 0
    piece: tuple[int, int, bool] | None = None
    """The epoch and the start of the latest trained batch's piece, and whether it was shuffled."""
    records: int = 0
    """Of that piece, those that are trained."""

    def note(self, piece: tuple[int, int, bool], records: int) -> bool:
        self.piece, self.records = piece, records
        return True


_progress: weakref.WeakKeyDictionary[Job, dict[str, _Progress]] = weakref.WeakKeyDictionary()


class _Sampler:
    """It stays with the DataLoader, whose workers may outlive a loop."""

    def __init__(self) -> None:
        self.batches: Iterator[list[int]] = iter(())

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


class _Loop:
    """Unlike a generator, it can go on after `StopIteration`, when a piece has come back."""

    def __init__(self, owner: PieceLoader, pieces: Pieces, progress: _Progress, passes: int):
        self._owner, self._passes = owner, passes
        self._cutter = _Cutter(pieces, progress, owner.batch_size, owner._shuffles)
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "_Loop":
        return self

    def __next__(self) -> Any:
        owner, cutter = self._owner, self._cutter
        while cutter.reader.trained < cutter.reader.read - len(cutter.epochs):
            cutter.reader.note_trained()
        while True:
            if self._batches is None:
                first = cutter.pieces._take()
                cutter.pieces._is_dry = first is None
                if first is None:
                    cutter.progress.passes = max(cutter.progress.passes, self._passes)
                    raise StopIteration
                owner._sampler.batches = cutter.batches(first)
                self._batches = iter(owner._loader)
            try:
                return next(self._batches)
            except StopIteration:
                self._batches = None
            finally:
                if self._batches is not None and cutter.epochs:
                    when_trained(partial(_enter, owner, cutter.epochs.popleft()))


def _enter(loader: PieceLoader, epoch: int) -> bool:
    loader.epoch = epoch
    return True


@dataclass
class _Cutter:
    """Cuts pieces into batches. It does not refer to its loop, whose workers end with that."""

    pieces: Pieces
    progress: _Progress
    size: int
    shuffles: bool
    reader: ReadAhead = field(default_factory=ReadAhead)
    epochs: deque[int] = field(default_factory=deque)
    """Of the batches that are read, and not yet given to the program."""

    def batches(self, piece: range | None) -> Iterator[list[int]]:
        """The records of each batch, for as long as a piece is free."""
        while piece is not None:
            records, key = np.arange(piece.start, piece.stop), (self.pieces.epoch, piece.start)
            if self.shuffles:
                np.random.default_rng(key).shuffle(records)
            own = *key, self.shuffles
            first = self.progress.records if self.progress.piece == own else 0
            for start in range(first, len(records), self.size):
                self.reader.read += 1
                self.reader.then(partial(self.progress.note, own, start + self.size))
                self.epochs.append(key[0])
                yield records[start : start + self.size].tolist()
            with self.reader:
                piece = self.pieces._take()
