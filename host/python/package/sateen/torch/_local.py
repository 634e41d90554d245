"""Makes a step of a `torch.optim` optimizer count for the tables that it was given.

The optimizer never sees their gradients. Its step hands them to the job's optimizer.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sateen import _native
from sateen._errors import InvalidError
from sateen.torch import _slots, _tensors
from sateen.torch._sessions import _optimizers, _tuning
from sateen.torch._sessions._served import Served
from sateen.torch._sessions._session import Session, open_sessions
from sateen.torch._sessions._trainer import Trainer
from sateen.torch._table._weight import Weight

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Link:
    """The hooks on one optimizer. They have no reference to it, so that it can be freed."""

    def __init__(self, session: Session, optimizer: Optimizer) -> None:
        self.session = session
        self._before = optimizer.register_step_pre_hook(self._before_step).id
        self._after = optimizer.register_step_post_hook(self._after_step).id
        self._is_stepping = False
        self._states: dict[int, object] = {}
        """What the optimizer's `state` had for each table when it was last stepped or loaded."""
        self._loaded: list[_native.Edits] = []
        optimizer.register_state_dict_pre_hook(lambda _: self._catch_up())
        optimizer.register_state_dict_post_hook(self._save, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def go_innermost(self, optimizer: Any) -> None:
        """The program's own hooks then see the tables' gradients."""
        optimizer._optimizer_step_pre_hooks.move_to_end(self._before)
        optimizer._optimizer_step_post_hooks.move_to_end(self._after, last=False)

    @_tensors.uncompiled
    def _before_step(self, optimizer: Optimizer, arguments: Any, named: Any) -> _Call:
        weights, session = _optimizers.weights(optimizer), self.session
        # A subclass that calls its base's `step` gets the hooks twice.
        if self._is_stepping and _tensors.steps_under_way() > 1:
            return arguments, named
        self._is_stepping = True
        if isinstance(session, Trainer) and session.is_open:
            session.before_optimizer(optimizer)
        else:
            session.models.forget(set(map(id, _optimizers.parameters(optimizer))))
        _hide(weights, is_hidden=True)

        def shown(closure: Callable[[], Any]) -> Any:
            _hide(weights, is_hidden=False)
            loss = closure()
            _hide(weights, is_hidden=True)
            return loss

        if callable(named.get("closure")):
            named = {**named, "closure": functools.partial(shown, named["closure"])}
        elif len(arguments) > 1 and callable(arguments[1]):
            arguments = arguments[0], functools.partial(shown, arguments[1]), *arguments[2:]
        return arguments, named

    @_tensors.uncompiled
    def _after_step(self, optimizer: Optimizer, arguments: Any, named: Any) -> None:
        if not self._is_stepping:
            return
        self._is_stepping = False
        weights, session = _optimizers.weights(optimizer), self.session
        _hide(weights, is_hidden=False)
        if not (isinstance(session, Trainer) and session.is_open):
            return
        if _optimizers.unscale(optimizer, weights):
            self._hand_over(optimizer, session)
        session.after_local(optimizer)

    def _hand_over(self, optimizer: Optimizer, session: Trainer) -> None:
        schedule = _optimizers.schedule_of(optimizer)
        for group, given in zip(optimizer.param_groups, schedule.given, strict=False):
            for weight in (it for it in group["params"] if type(it) is Weight):
                storage = weight.home
                if not (isinstance(storage, Served) and storage.session is session):
                    continue
                weight.optimizers.add(optimizer)
                if not any(isinstance(it, _optimizers.Served) for it in weight.optimizers):
                    # In PyTorch, an optimizer that is new or was cleared has no state.
                    is_fresh = self._states.get(id(weight)) is not optimizer.state[weight]
                    if is_fresh and storage in session.outbox.trained:
                        session.edits.append(_slots.replacement(session, storage.name, True, {}))
                    _follow(session, storage, optimizer, (given, schedule.defaults), group)
                session.outbox.hold(weight, optimizer)
        self._note_states(optimizer)

    def _note_states(self, optimizer: Optimizer) -> None:
        self._states = {id(it): optimizer.state[it] for it in _optimizers.weights(optimizer)}

    def _catch_up(self) -> None:
        if self.session.is_open:
            self.session.catch_up()

    def _save(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if self.session.is_open or _optimizers.weights(optimizer):
            _slots.save(self.session, optimizer, {}, state)

    def _before_load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        self._loaded = _slots.take(self.session, optimizer, {}, state)

    def _after_load(self, optimizer: Optimizer) -> None:
        if self._loaded and isinstance(self.session, Trainer):
            self._note_states(optimizer)
            self.session.edits += self._loaded
            self.session.commit()


_links: weakref.WeakKeyDictionary[Optimizer, _Link] = weakref.WeakKeyDictionary()


def _follow(
    session: Trainer,
    storage: Served,
    optimizer: Optimizer,
    given: _tuning.FirstSettings,
    group: _tuning.Settings,
) -> None:
    """Has the rows follow `group`, as measured from the table's first optimizer of this class."""
    served, key = storage.table._native.optimizer(), (storage.name, _tuning.algorithm(optimizer))
    rate = session.tuner.settings(served).get("lr")
    first = session.memory.first_settings(key, given, served, rate)
    session.tuner.follow(served, storage.name, optimizer, first, group)


def _hide(weights: list[Weight], *, is_hidden: bool) -> None:
    for weight in weights:
        weight.is_hidden = is_hidden


def _link(optimizer: Optimizer) -> _Link | None:
    """None for an optimizer that has nothing to do with a job."""
    if isinstance(optimizer, _optimizers.Served):
        return None
    if (link := _links.get(optimizer)) is None:
        storages = (it.home for it in _optimizers.weights(optimizer))
        sessions = [it.session for it in storages if isinstance(it, Served)]
        sessions += [
            it for it in open_sessions() if optimizer in it.optimizers or it.owns(optimizer)
        ]
        if sessions:
            sessions[0].optimizers.setdefault(optimizer, sessions[0].owns(optimizer))
            link = _links[optimizer] = _Link(sessions[0], optimizer)
    return link


def _on_new_group(optimizer: Optimizer) -> None:
    if (link := _link(optimizer)) and link.session.is_open:
        link.session.catch_up(is_early=True)


@_tensors.uncompiled
def _before_any_step(optimizer: Optimizer, arguments: Any, named: Any) -> None:
    for weight in _optimizers.weights(optimizer):
        if weight.gradient:
            check_trainable(weight)
    if link := _link(optimizer):
        link.go_innermost(optimizer)
    _optimizers.note_step(optimizer)


def check_trainable(weight: Weight) -> None:
    storage = weight.home
    if not isinstance(storage, Served):
        raise InvalidError(
            f"{storage} is in no job, so it cannot be trained; make the module with the job, make "
            "its optimizer, and then call `load_state_dict`"
        )
    if not isinstance(storage.session, Trainer):
        raise InvalidError(
            f"{storage}: only a trainer can train it; {storage.session.why_no_trainer()}"
        )


_scaler_step = GradScaler.step


@functools.wraps(_scaler_step)
def _checked_scaler_step(self: GradScaler, optimizer: Optimizer, *others: Any, **named: Any) -> Any:
    for session in open_sessions() if self.is_enabled() else []:
        is_of_job = optimizer in session.optimizers or session.owns(optimizer)
        if isinstance(session, Trainer) and is_of_job and (loose := session.outbox.loose()):
            raise InvalidError(
                f"{loose[0].home} is in no optimizer, so `GradScaler` cannot unscale its gradient; "
                "give the optimizer the embedding's `parameters()` too"
            )
    return _scaler_step(self, optimizer, *others, **named)


GradScaler.step = _checked_scaler_step  # type: ignore[method-assign]
register_optimizer_step_pre_hook(_before_any_step)
_optimizers.on_new_group.append(_on_new_group)
