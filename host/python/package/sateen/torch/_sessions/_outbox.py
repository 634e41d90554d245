"""The gradients of rows that optimizers have applied, kept until the job's step ends."""

import weakref
from collections.abc import Mapping

import numpy as np
from torch.optim import Optimizer

from sateen._errors import InvalidError
from sateen._parameters import Table
from sateen._steps import RowGradients
from sateen.torch._sessions import _optimizers
from sateen.torch._table import _gradient
from sateen.torch._table._gradient import Gradient
from sateen.torch._table._storage import Storage
from sateen.torch._table._weight import Weight

MAX_LOOKUPS = 65_536
"""Of one embedding, with a gradient, between two steps. More mean that nobody ends the step."""


class Outbox:
    """A table is *loose* if no optimizer was given it. Each step then takes its gradient away."""

    def __init__(self, tables: Mapping[Storage, Table]) -> None:
        self._tables = tables
        self._with_gradients: dict[int, Weight] = {}
        self._held: dict[tuple[Gradient, int], RowGradients] = {}
        """By gradient and optimizer, so that a call which is repeated holds none twice."""
        self.trained: weakref.WeakSet[Storage] = weakref.WeakSet()
        """The embeddings from which a step has taken a gradient."""
        self.trained_tables: set[str] = set()
        self._loose_tables: dict[str, Table] = {}
        self._optimized_tables: set[str] = set()
        """Both hold those whose gradients were taken since `pop_loose_tables`."""

    def note(self, weight: Weight) -> None:
        self._with_gradients[id(weight)] = weight
        if weight.gradient and weight.gradient.lookups > MAX_LOOKUPS:
            raise InvalidError(
                f"{weight.home}: {MAX_LOOKUPS} gradients wait for a step; call `step()` on the "
                "job or on an optimizer"
            )

    def take(self, weight: Weight, by: Optimizer | None) -> RowGradients:
        """What `by` is to push. It is nothing if another optimizer has applied this gradient."""
        gradient = weight.gradient
        if gradient is None or gradient.taken_by not in (None, id(by)):
            return []
        table, batches = self._tables[weight.home], gradient.batches()
        gradient.taken_by, gradient.lookups = id(by), 0
        self.trained.add(weight.home)
        self.trained_tables.add(table.name)
        if weight.optimizers:
            self._optimized_tables.add(table.name)
        else:
            self._loose_tables[table.name] = table
        return [(table.name, table._native, ids.view(np.uint64), it.ravel()) for ids, it in batches]

    def hold(self, weight: Weight, by: Optimizer | None) -> None:
        if weight.gradient and (batches := self.take(weight, by)):
            self._held[weight.gradient, id(by)] = batches

    def loose(self) -> list[Weight]:
        return [
            it for it in list(self._with_gradients.values()) if it.gradient and not it.optimizers
        ]

    def pop_loose_tables(self) -> list[Table]:
        """Those whose gradients in this step came from no optimizer."""
        loose, self._loose_tables = self._loose_tables, {}
        optimized, self._optimized_tables = self._optimized_tables, set()
        return [table for name, table in loose.items() if name not in optimized]

    def hold_loose(self, *, also_served: bool = False) -> None:
        """With `also_served`, it also takes what only a `sateen.torch.Optimizer` is waiting for."""
        with _gradient.lock:
            for key, weight in list(self._with_gradients.items()):
                gradient, optimizers = weight.gradient, weight.optimizers
                is_waiting = gradient is not None and gradient.taken_by in (None, id(None))
                is_served = also_served and all(
                    isinstance(it, _optimizers.Served) for it in optimizers
                )
                if is_waiting and (is_served or not optimizers):
                    self.hold(weight, None)
                    weight.grad = None
                elif is_waiting:
                    continue
                del self._with_gradients[key]

    def lists(self) -> list[RowGradients]:
        """The native step empties each."""
        with _gradient.lock:
            self._held = {key: it for key, it in self._held.items() if it}
            return list(self._held.values())
