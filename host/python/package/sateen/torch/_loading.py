"""What `load_state_dict` does with an embedding's rows."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from sateen import _arguments
from sateen._errors import InvalidError
from sateen.torch import _tensors
from sateen.torch._sessions import _modules
from sateen.torch._sessions._reader import Reader
from sateen.torch._sessions._served import Served
from sateen.torch._sessions._session import Session
from sateen.torch._sessions._trainer import Trainer
from sateen.torch._table._storage import Copy
from sateen.torch._table._weight import Weight

RUN = "sateen_run"
"""The key under which a state says which run of a job it is from."""


class _Load(Enum):
    WARM_START = auto()
    """Stored rows win, so that the same program is right after a restart."""
    RESTORE = auto()
    COPY = auto()
    """The module leaves the job, whose table another one is training."""


_waiting: weakref.WeakKeyDictionary[nn.Module, Callable[[nn.Module], None]] = (
    weakref.WeakKeyDictionary()
)


def load(
    module: nn.Module,
    weight: Weight,
    prefix: str,
    state: Mapping[str, Any],
    about: Mapping[str, Any],
) -> bool:
    """False if the module needs rows, and `state` has none."""
    storage, rows = weight.home, state.get(f"{prefix}weight")
    has_ids = f"{prefix}ids" in state
    how = _choose(weight, storage, about.get(RUN), has_ids) if isinstance(storage, Served) else None
    if rows is None:
        return how is _Load.WARM_START
    if not isinstance(rows, Tensor) or rows.dim() != 2:
        raise InvalidError(f"{storage}: expected `{prefix}weight` to be a matrix")
    _arguments.check_count(len(rows), 0, storage)
    ids = _tensors.ids(state[f"{prefix}ids"], storage) if has_ids else np.arange(len(rows))
    values = _arguments.floats(_tensors.floats(rows), (len(ids), storage.dim), storage, "rows")
    if not isinstance(storage, Served):
        storage.write(ids, values, replaces=True)
        return True

    session, then = storage.session, partial(_after_load, module, prefix)
    if how is _Load.COPY:
        weight.home, weight.on_gradient, weight.grad = Copy(storage, ids, values), None, None
        then(partial(_leave, session))
    elif how is _Load.RESTORE and isinstance(session, Trainer):
        session.catch_up()
        session.edits.append(storage.table._native.replacement(ids.view(np.uint64), values.ravel()))
        then(lambda _: session.commit())
    else:
        storage.table.warm_start(ids, values)
        if isinstance(session, Trainer) and (restart := session.restart):
            if RUN in about:
                kept = "this trainer has joined a trained model, whose values win over a state"
                warnings.warn(f"{storage}: {kept} that is loaded before a step", stacklevel=2)
            then(lambda _: restart.undo_changes())
        elif isinstance(session, Reader):
            session.expire()
    return True


def _choose(weight: Weight, storage: Served, run: object, has_ids: bool) -> _Load:
    session = storage.session
    is_of_run = run == session.job._native.run_id()
    if not isinstance(session, Trainer):
        return _Load.COPY if is_of_run else _Load.WARM_START
    session.settle()
    trained = list(session.outbox.trained)
    if storage in trained:
        return _Load.RESTORE
    if not weight.optimizers and any(it.name == storage.name for it in trained):
        return _Load.COPY if has_ids else _Load.WARM_START
    has_run = storage.opened_after < session.steps_taken
    return _Load.RESTORE if has_run or (is_of_run and session.optimizers) else _Load.WARM_START


def _leave(session: Session, root: nn.Module) -> None:
    session.models.forget({id(it) for it in (*root.parameters(), *root.buffers())})


def _after_load(module: nn.Module, prefix: str, action: Callable[[nn.Module], None]) -> None:
    """Runs `action` on the module whose `load_state_dict` was called, as that call ends."""
    ancestors = _modules.ancestors(module, prefix)
    for ancestor in ancestors:
        if _run_waiting not in ancestor._load_state_dict_post_hooks.values():
            ancestor.register_load_state_dict_post_hook(_run_waiting)
        _waiting[ancestor] = action
    if not ancestors:
        action(module)


def _run_waiting(module: nn.Module, keys: object) -> None:
    if action := _waiting.pop(module, None):
        action(module)
