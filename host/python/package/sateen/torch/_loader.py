"""A DataLoader for a job's pieces."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from sateen import _arguments
from sateen._errors import InvalidError
from sateen._job import Job
from sateen._pieces import Pieces
from sateen._reading import ReadAhead

BATCHES_A_PIECE = 16


class PieceLoader:
    """Gives this trainer batches of `dataset`, which all trainers share by the pieces `name`.

    Workers may read ahead: a piece is finished only once its last batch is trained. A piece
    has `piece` records, and no batch spans two. `shuffle` mixes the records within each piece.
    `options` are those of a `DataLoader`, such as `num_workers` and `collate_fn`.

    A loop over it makes `epochs` passes, and the next loop as many more. After a `break`, the next
    loop goes on with the pieces that were not finished.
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
        self._epochs, self._loops = _arguments.whole(epochs, "epochs"), 0
        self._shuffles = shuffle
        self._sampler = _Sampler()
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, **options)

    def __iter__(self) -> Iterator[Any]:
        passes = self._epochs * (self._loops + 1)
        return _Loop(self, self._job.pieces(self._name, self._size, self._piece, passes))


class _Sampler:
    """It stays with the DataLoader, whose workers may outlive a loop."""

    def __init__(self) -> None:
        self.batches: Iterator[list[int]] = iter(())

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


class _Loop:
    """Unlike a generator, it can go on after `StopIteration`, when a piece has come back."""

    def __init__(self, owner: PieceLoader, pieces: Pieces) -> None:
        self._owner, self._pieces, self._number = owner, pieces, owner._loops
        self._reader = ReadAhead()
        self._epochs: deque[int] = deque()
        """Of the batches that are read, and not yet given to the program."""
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "_Loop":
        return self

    def __next__(self) -> Any:
        owner, reader = self._owner, self._reader
        while reader.trained < reader.read - len(self._epochs):
            reader.note_trained()
        while True:
            if self._batches is None:
                first = self._pieces._take()
                self._pieces._is_dry = first is None
                if first is None:
                    owner._loops = self._number + 1
                    raise StopIteration
                owner._sampler.batches = _numbers(owner, self._pieces, first, reader, self._epochs)
                self._batches = iter(owner._loader)
            try:
                return next(self._batches)
            except StopIteration:
                self._batches = None
            finally:
                if self._batches is not None and self._epochs:
                    owner.epoch = self._epochs.popleft()


def _numbers(
    owner: PieceLoader, pieces: Pieces, piece: range | None, reader: ReadAhead, epochs: deque[int]
) -> Iterator[list[int]]:
    """The records of each batch, for as long as a piece is free."""
    while piece is not None:
        records = np.arange(piece.start, piece.stop)
        if owner._shuffles:
            np.random.default_rng([pieces.epoch, piece.start]).shuffle(records)
        for start in range(0, len(records), owner.batch_size):
            reader.read += 1
            epochs.append(pieces.epoch)
            yield records[start : start + owner.batch_size].tolist()
        with reader:
            piece = pieces._take()
