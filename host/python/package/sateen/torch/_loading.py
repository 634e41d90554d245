"""What `load_state_dict` does with an embedding's rows."""

import weakref
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from sateen import _arguments
from sateen._errors import InvalidError
from sateen._parameters import Table
from sateen.torch import _tensors
from sateen.torch._sessions import _modules, _optimizers
from sateen.torch._sessions._reader import Reader
from sateen.torch._sessions._served import Served
from sateen.torch._sessions._session import Session, warm_start
from sateen.torch._sessions._trainer import Trainer
from sateen.torch._table._row_tensor import Fetched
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
    roots = sorted(_modules.ancestors(module, prefix), key=_is_lightnings, reverse=True)
    root, how = roots[0] if roots else module, None
    if isinstance(storage, Served):
        how = _choose(root, storage, about.get(RUN), has_ids)
    if rows is None:
        return how is _Load.WARM_START
    if isinstance(rows, Fetched) and rows.origin and rows.origin() is storage:
        # A state that was not copied has the model's own dense tensors, which have moved on.
        if any(type(it) is not Weight for it in _tensors_of(root)):
            return True
    if not isinstance(rows, Tensor) or rows.dim() != 2:
        raise InvalidError(f"{storage}: expected `{prefix}weight` to be a matrix")
    _arguments.check_count(len(rows), 0, storage)
    ids = _tensors.ids(state[f"{prefix}ids"], storage) if has_ids else np.arange(len(rows))
    values = _arguments.floats(_tensors.floats(rows), (len(ids), storage.dim), storage, "rows")
    if not isinstance(storage, Served):
        storage.write(ids, values, replaces=True)
        return True

    session, then = storage.session, partial(_after_load, module, roots)
    if how is _Load.COPY:
        weight.home, weight.on_gradient, weight.grad = Copy(storage, ids, values), None, None
        then(partial(_leave, session))
    elif how is _Load.RESTORE and isinstance(session, Trainer):
        if _is_lightnings(root):
            session.end_restart()
        session.catch_up()
        session.edits.append(storage.table._native.replacement(ids.view(np.uint64), values.ravel()))
        then(session.commit)
    else:
        # After a restart, and in an evaluator, a plain state is the one that training began with.
        is_usual = not has_ids and (isinstance(session, Reader) or session.job._joined_at)
        (Table.warm_start if is_usual else warm_start)(storage.table, ids, values)
        if isinstance(session, Trainer) and (restart := session.restart):
            then(lambda _: restart.undo_changes())
        elif isinstance(session, Reader):
            session.expire()
    return True


def _choose(root: nn.Module, storage: Served, run: object, has_ids: bool) -> _Load:
    session = storage.session
    is_of_run = run == session.job._native.run_id()
    if not isinstance(session, Trainer):
        has_read = isinstance(session, Reader) and session.has_read
        return _Load.COPY if is_of_run or (has_ids and has_read) else _Load.WARM_START
    session.settle()
    trained = list(session.outbox.trained)
    optimized = {id(it) for own in session.optimizers for it in _optimizers.parameters(own)}

    def is_trained(model: nn.Module) -> bool:
        return any(type(it) is Weight and it.home in trained for it in model.parameters())

    def is_optimized(model: nn.Module) -> bool:
        return is_trained(model) or any(id(it) in optimized for it in model.parameters())

    if is_trained(root):
        return _Load.RESTORE
    has_rival = any(is_optimized(it) and _has_other(it, storage) for it in session.roots())
    if has_rival and not is_optimized(root):
        return _Load.COPY if has_ids else _Load.WARM_START
    if _is_lightnings(root) and run is not None and session.job._native.is_sync():
        return _Load.RESTORE
    was_trained = has_ids and storage.name in session.outbox.trained_tables
    if storage.opened_after < session.steps_taken or (
        is_optimized(root) and (is_of_run or was_trained)
    ):
        return _Load.RESTORE
    return _Load.WARM_START


def _is_lightnings(model: nn.Module) -> bool:
    """Lightning resumes by itself, at a place in the data that must fit the weights."""
    return any(it.__name__ == "LightningModule" for it in type(model).__mro__)


def _has_other(model: nn.Module, storage: Served) -> bool:
    """Whether it has another embedding on the same table."""
    homes = (it.home for it in model.parameters() if type(it) is Weight)
    return any(it is not storage and it.name == storage.name and type(it) is Served for it in homes)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _leave(session: Session, root: nn.Module) -> None:
    session.models.forget(set(map(id, _tensors_of(root))))


def _after_load(
    module: nn.Module, roots: list[nn.Module], action: Callable[[nn.Module], None]
) -> None:
    """Runs `action` on the one of `roots` whose `load_state_dict` was called, as that call ends."""
    for root in roots:
        if _run_waiting not in root._load_state_dict_post_hooks.values():
            root.register_load_state_dict_post_hook(_run_waiting)
        _waiting[root] = action
    if not roots:
        action(module)


def _run_waiting(module: nn.Module, keys: object) -> None:
    if action := _waiting.pop(module, None):
        action(module)
