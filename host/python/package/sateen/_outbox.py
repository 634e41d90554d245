"""The gradients that autograd has produced, kept until the step ends."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from sateen import _native
from sateen._arguments import Floats, Ids
from sateen._errors import InvalidError
from sateen._parameters import Dense, Table

MAX_HELD = 4096
"""Gradients of one table between two steps. More mean that nobody ends the step."""


class Outbox:
    """As in PyTorch, all backward passes before a step add up to one update."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[Table, list[tuple[Ids, Floats]]]] = {}
        self._checked: deque[Callable[[], None]] = deque()

    def hold(self, table: Table, ids: Ids, gradients: Floats) -> None:
        _, held = self._held.setdefault(table.name, (table, []))
        if len(held) >= MAX_HELD:
            raise InvalidError(
                f"{table}: {MAX_HELD} gradients wait for a step; call `step()` on the job "
                "or on a `sateen.torch.Optimizer`"
            )
        held.append((ids, gradients))

    def discard(self, tables: Iterable[Table]) -> None:
        for table in tables:
            self._held.pop(table.name, None)

    def seal(self, dense: Sequence[tuple[Dense, Floats]]) -> None:
        """Takes what is held, and `dense`, for sending. One bad value discards all of it."""
        held, self._held = self._held, {}
        pushes: list[Callable[[], None]] = []
        for table, batches in held.values():
            ids, gradients = batches[0]
            if len(batches) > 1:
                ids, gradients = map(np.concatenate, zip(*batches, strict=True))
            _check(table, gradients)
            pushes.append(partial(table.push, ids, gradients))
        for tensor, gradient in dense:
            _check(tensor, gradient)
            pushes.append(partial(tensor.push, gradient))
        self._checked.extend(pushes)

    def send(self) -> None:
        """After an interruption, the next call sends the rest."""
        while self._checked:
            try:
                self._checked[0]()
            except InvalidError:
                self._checked.clear()
                raise
            self._checked.popleft()


def _check(parameter: Table | Dense, gradient: Floats) -> None:
    if not _native.all_finite(gradient.ravel()):
        raise InvalidError(
            f"{parameter}: NaN or infinity in the gradient, so this step's gradients are discarded"
        )
