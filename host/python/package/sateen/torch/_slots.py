"""What the job's optimizers keep for tables and tensors, as a part of a `state_dict`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from sateen import _native
from sateen._errors import InvalidError
from sateen.torch import _tensors
from sateen.torch._loading import RUN
from sateen.torch._sessions import _optimizers
from sateen.torch._sessions._served import Served
from sateen.torch._sessions._session import Session
from sateen.torch._sessions._trainer import Trainer
from sateen.torch._table._weight import Weight

Names = Mapping[int, str]
"""The names of an optimizer's dense tensors in the job, by their parameters' `id`."""


def save(session: Session, optimizer: Optimizer, names: Names, state: dict[str, Any]) -> None:
    """Adds them to a `state_dict`, under the names of the plugin's slots."""
    if isinstance(session, Trainer):
        session.settle()
    native = session.job._native
    state[RUN] = native.run_id()
    for key, parameter, name in _members(optimizer, names, state):
        state["state"].pop(key, None)
        storage = parameter.home if type(parameter) is Weight else None
        if isinstance(storage, Served):
            if not (columns := len(session.tuner.slots(storage.table._native.optimizer()))):
                continue
            storage.check_copy(len(storage.table), columns)
        updates, ids, slots = native.slots(name)
        if updates and slots:
            order = np.argsort(ids.view(np.int64))
            own: dict[str, Any] = {"ids": ids.view(np.int64)[order]} if storage else {}
            for slot, values in slots.items():
                if storage:
                    own[slot] = values.reshape(len(ids), -1 if len(ids) else storage.dim)[order]
                else:
                    own[slot] = values.reshape(parameter.shape)
            tensors = {slot: torch.from_numpy(values) for slot, values in own.items()}
            state["state"][key] = {
                "step": torch.tensor(float(updates), dtype=torch.float64),
                **tensors,
            }


def take(
    session: Session, optimizer: Optimizer, names: Names, state: dict[str, Any]
) -> list[_native.Edits]:
    """Takes them out of a shallow copy of a `state_dict`, as the edits that restore them."""
    sizes = [
        [len(it["params"]) for it in own] for own in (optimizer.param_groups, state["param_groups"])
    ]
    if sizes[0] != sizes[1]:
        # PyTorch refuses it next.
        return []
    state["state"] = dict(state["state"])
    members = [
        (it, name, state["state"].pop(key, {}))
        for key, it, name in _members(optimizer, names, state)
    ]
    if not isinstance(session, Trainer):
        return []
    # A state that every start of the program loads must not undo training after a restart.
    if session.restart and state.get(RUN) != session.job._native.run_id():
        return []
    session.catch_up()
    session.settle()
    return [replacement(session, name, type(it) is Weight, own) for it, name, own in members]


def replacement(
    session: Session, name: str, is_table: bool, state: Mapping[str, Any]
) -> _native.Edits:
    """Slots that `state` lacks begin afresh."""
    slots = {key: it for key, it in state.items() if key not in ("step", "ids") and it is not None}
    if wrong := [key for key, it in slots.items() if not isinstance(it, Tensor)]:
        raise InvalidError(f"`{name}`: expected the optimizer's `{wrong[0]}` to be a tensor")
    ids = np.arange(max(map(len, slots.values()), default=0) if is_table else 0)
    if "ids" in state:
        ids = _tensors.ids(state["ids"], f"table `{name}`")
    values = {key: _tensors.floats(it).ravel() for key, it in slots.items()}
    # PyTorch's SGD keeps no count, and its momentum tells that it has taken a step.
    updates = int(state.get("step", bool(slots)))
    return session.job._native.slot_replacement(name, updates, ids.view(np.uint64), values)


def _members(
    optimizer: Optimizer, names: Names, state: dict[str, Any]
) -> list[tuple[int, Tensor, str]]:
    """The parameters whose state the job has, each with its key in `state` and its name."""
    keys = (key for group in state["param_groups"] for key in group["params"])
    members: list[tuple[int, Tensor, str]] = []
    for key, parameter in zip(keys, _optimizers.parameters(optimizer), strict=True):
        if type(parameter) is Weight and isinstance(parameter.home, Served):
            members.append((key, parameter, parameter.home.name))
        elif name := names.get(id(parameter)):
            members.append((key, parameter, name))
    return members
