"""Finds the models that are under DDP."""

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
        self.find_models()
        return self._groups.get(id(weight))

    def find_models(self) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            self._groups, self._revision = {}, None
        elif self._revision != _modules.revision:
            self._groups, self._revision = {}, _modules.revision
            for part in (part for root in _modules.roots() for part in root.modules()):
                if isinstance(part, DistributedDataParallel) and part.process_group.size() > 1:
                    self._groups |= dict.fromkeys(map(id, part.parameters()), part.process_group)
                    _waits.watch(part, self._note_wait)
