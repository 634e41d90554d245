"""Finds the tables whose models are under DDP."""

from collections.abc import Callable
from typing import Any

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from sateen.torch._sessions import _modules, _waits
from sateen.torch._table._weight import Weight


class Parallel:
    def __init__(self, note_wait: Callable[[float], None]) -> None:
        self._note_wait = note_wait
        self._groups: dict[int, Any] = {}
        self._revision: int | None = None

    def ranks_of(self, weight: Weight) -> Any:
        """The process group that averages the gradients of the weight's model, or None."""
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        if self._revision != _modules.revision:
            self._revision = _modules.revision
            parts = (part for root in _modules.roots() for part in root.modules())
            self._groups = {}
            for part in parts:
                if isinstance(part, DistributedDataParallel) and part.process_group.size() > 1:
                    self._groups |= dict.fromkeys(map(id, part.parameters()), part.process_group)
                    _waits.watch(part, self._note_wait)
        return self._groups.get(id(weight))
