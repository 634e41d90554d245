"""The gradients that autograd has produced, kept until the step ends."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from sateen import _native
from sateen._arguments import Floats, Ids
from sateen._errors import InvalidError
from sateen._parameters import Table

MAX_HELD = 65_536
"""Lookups with a gradient between two steps. More mean that nobody ends the step."""


class Held(NamedTuple):
    name: str
    table: _native.Table
    ids: Ids
    gradients: Floats

    def __eq__(self, other: object) -> bool:
        return self is other


class Outbox:
    """As in PyTorch, all backward passes before a step add up to one update."""

    def __init__(self) -> None:
        self.held: list[Held] = []
        """The native step empties it."""

    def hold(self, table: Table, ids: Ids, gradients: Floats) -> None:
        if len(self.held) >= MAX_HELD:
            raise InvalidError(
                f"{table}: {MAX_HELD} gradients wait for a step; call `step()` on the job "
                "or on a `sateen.torch.Optimizer`"
            )
        self.held.append(Held(table.name, table._native, ids, gradients.ravel()))

    def discard(self, tables: Iterable[Table]) -> None:
        names = {table.name for table in tables}
        for batch in self.held.copy():
            if batch.name in names:
                # Another thread's step may have taken it.
                with suppress(ValueError):
                    self.held.remove(batch)
