"""Puts a module's dense parameters on the servers."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sateen import _arguments
from sateen._errors import InvalidError
from sateen._job import Job
from sateen._serving._model import Model
from sateen.torch import _devices, _local, _slots, _tensors
from sateen.torch._serving._serving import Serving
from sateen.torch._sessions import _mirror, _modules, _optimizers, _tuning
from sateen.torch._sessions._mirror import Mirror
from sateen.torch._sessions._served import Served, session_of
from sateen.torch._sessions._trainer import Ending, Trainer
from sateen.torch._sessions._tuning import Settings
from sateen.torch._table._weight import Weight

_Loss = TypeVar("_Loss")

_STATE_IS_REMOTE = (
    "this optimizer's state is on the servers; read it with `state_dict()`, and change or clear it "
    "with `load_state_dict`"
)


class _RemoteState(defaultdict[Tensor, Any]):
    """It is empty, and refuses what would seem to work."""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise InvalidError(_STATE_IS_REMOTE)

    __missing__ = __setitem__ = clear = pop = _refuse


class Optimizer(_optimizers.Served):
    """A `torch.optim.Optimizer` for which the job's optimizers do the arithmetic.

    Each of `module`'s parameters becomes a dense tensor of its name, and takes the values that win
    there: a checkpoint's, or else the first trainer's. `optimizer` names one in the job file. It
    can also be a function from a parameter's name to that, or to None for one that stays local.

    There is a group in `param_groups` for each optimizer of the job that the module uses, with its
    name as "optimizer" and its plugin's parameters. A number that is set there goes with the step.
    """

    _step_supports_amp_scaling = True
    """`GradScaler` then calls `step` even if it is to be skipped, for which other trainers wait."""

    def __new__(cls, job: object = None, *others: object, **named: object) -> "Optimizer":
        return object.__new__(_ReadOnly if isinstance(job, Model) else cls)

    def __init__(
        self,
        job: Job | Model,
        module: nn.Module,
        optimizer: str | Callable[[str], str | None] = "default",
    ) -> None:
        self._session = session_of(job)
        if not isinstance(module, nn.Module):
            raise _arguments.unexpected("a module, whose parameters have names", module)
        self._module = module
        self._choose = optimizer if callable(optimizer) else lambda _: optimizer
        self._mirrors: dict[int, Mirror] = {}
        """By the `id` of their parameters."""
        self._settings: list[Settings] = []
        """The job's own values for each group, as of the last step."""

        groups: dict[str | None, list[Tensor]] = {}
        for name, parameter in self._named().values():
            if chosen := self._optimizer_of(name, parameter):
                groups.setdefault(chosen, []).append(parameter)
        groups = groups or {None: []}
        super().__init__([{"params": it, "optimizer": name} for name, it in groups.items()], {})
        self.state = _RemoteState()
        # Schedulers look here for whether there is a momentum.
        first, *others = self._settings
        self.defaults = {key: it for key, it in first.items() if all(key in own for own in others)}
        self._session.given[id(module)] = module
        self._session.optimizers[self] = True
        _modules.note(module)
        self._session.catch_up(is_early=True)
        if not isinstance(self._session, Trainer):
            self.pull()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters that the module has gained. "optimizer" names theirs in the job file."""
        given, named = param_group["params"], self._named()
        members = [given] if isinstance(given, Tensor) else list(given)
        tensors = [it[1] if isinstance(it, tuple) else it for it in members]
        if any(id(it) not in named for it in tensors):
            raise InvalidError("a parameter needs a name in the job, so add it to the module first")
        if "optimizer" not in param_group:
            chosen = (self._optimizer_of(*named[id(it)]) for it in tensors)
            param_group["optimizer"] = next(filter(None, chosen), "default")
        optimizer = param_group["optimizer"]

        mirrors = {id(it): self._serve(*named[id(it)], optimizer) for it in tensors}
        settings = self._settings_of(optimizer)
        if optimizer and isinstance(self._session, Trainer):
            settings = self._session.memory.before_swaps(optimizer) or settings
        own = {key: param_group.pop(key) for key in settings if key in param_group}
        param_group.update(settings, params=members)
        super().add_param_group(param_group)
        param_group.update(own)
        self._settings.append(settings)
        self._mirrors.update({key: it for key, it in mirrors.items() if it})
        _mirror.pull(it for it in mirrors.values() if it and it.is_new)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients of the parameters on the servers, and of the module's tables."""
        if isinstance(self._session, Trainer):
            self._session.abandon()
        if not set_to_none:
            return super().zero_grad(set_to_none)
        # PyTorch would first read each `grad`, for which a table has to make a tensor.
        for parameter in _optimizers.parameters(self):
            parameter.grad = None

    @_tensors.uncompiled
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:  # type: ignore[override]
        """Pushes all gradients, ends the job's step, and pulls the new values.

        If any gradient holds NaN or infinity, this raises, nothing is pushed, and the step stays
        open. After an interruption, call it again if the job's `current_step` has not risen, and
        `pull` if it has.
        """
        session = self._session
        if not isinstance(session, Trainer):
            raise InvalidError(f"only a trainer can take steps; {session.why_no_trainer()}")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # A restarted trainer has made its groups as they were before any swap.
        session.catch_up()
        self._follow_swaps()
        session.step_with(lambda: self._gather(session))
        self._follow_swaps()
        return loss

    def pull(self) -> None:
        """Gives the module the servers' current values. A trainer keeps what it has changed."""
        for weight in _optimizers.weights(self):
            if not isinstance(weight.home, Served):
                raise InvalidError(
                    f"{weight.home} has been given a state, and no longer follows the job; leave "
                    "out `load_state_dict`, since a pull brings the buffers too"
                )
        self._session.pull()

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, with the plugin's slots. A table's also have their rows' `ids`."""
        self._session.catch_up()
        state = super().state_dict()
        _slots.save(self._session, self, self._names(), state)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state, before, session = dict(state_dict), self.param_groups, self._session
        edits = _slots.take(session, self, self._names(), state)
        super().load_state_dict({**state, "state": {}})
        self.state = _RemoteState()
        for group, own in zip(self.param_groups, before, strict=True):
            group.update({**own, **group, "optimizer": own["optimizer"]})
        if edits and isinstance(session, Trainer):
            session.edits += edits
            session.commit()

    def __reduce__(self) -> NoReturn:
        raise InvalidError("this optimizer is tied to its job, so copy its `state_dict()` instead")

    def _named(self) -> dict[int, tuple[str, Tensor]]:
        named: dict[int, tuple[str, Tensor]] = {}
        for name, (holder, key, is_buffer) in _modules.places(self._module):
            if not is_buffer and (parameter := holder[key]) is not None:
                named.setdefault(id(parameter), (name, parameter))
        return named

    def _names(self) -> dict[int, str]:
        return {key: mirror.name for key, mirror in self._mirrors.items()}

    def _optimizer_of(self, name: str, parameter: Tensor) -> str | None:
        if type(parameter) is not Weight:
            chosen = self._choose(name)
            return None if chosen is None else _arguments.text(chosen, "optimizer")
        if isinstance(parameter.home, Served):
            return parameter.home.table._native.optimizer()
        if parameter.requires_grad:
            _local.check_trainable(parameter)
        return None

    def _settings_of(self, optimizer: str | None) -> Settings:
        try:
            return self._session.tuner.settings(optimizer) if optimizer else {}
        except InvalidError:
            # A reader opens a tensor whatever its optimizer is.
            if isinstance(self._session, Trainer):
                raise
            return {}

    def _serve(self, name: str, parameter: Tensor, optimizer: str) -> Mirror | None:
        if type(parameter) is Weight:
            if (own := self._optimizer_of(name, parameter)) != optimizer:
                raise InvalidError(f"{parameter.home} has the optimizer `{own}`, not `{optimizer}`")
            return None
        if is_lazy(parameter):
            raise InvalidError(f"`{name}` has no shape yet; run the lazy module once first")
        if not parameter.is_floating_point():
            raise InvalidError(f"`{name}`: expected real numbers, got {parameter.dtype}")
        if parameter.is_inference():
            raise InvalidError(f"`{name}` was made under `inference_mode`; use `no_grad`")
        if not parameter.numel():
            return None
        if isinstance(self._session, Trainer) and self._session.steps_taken:
            self._session.models.drop_replaced(self._module, name, parameter)
        return self._session.models.serve(self._module, name, parameter, optimizer)

    def _gather(self, session: Trainer) -> Ending:
        if not isinstance(self.state, _RemoteState):
            raise InvalidError(_STATE_IS_REMOTE)
        session.before_optimizer(self)
        session.follow()
        if replaced := [it for it in self._mirrors.values() if session.models.is_replaced(it)]:
            raise InvalidError(
                f"`{replaced[0].name}` was replaced in the module, so this Optimizer would not "
                "train it; make a new Optimizer"
            )
        ending, parameters = Ending(), list(_optimizers.parameters(self))
        is_applied = _optimizers.unscale(self, parameters)
        gradients: list[tuple[Mirror, Tensor]] = []
        for place, group in enumerate(self.param_groups):
            names = []
            for parameter in group["params"]:
                if type(parameter) is Weight:
                    names.append(parameter.home.name)
                    rows = session.outbox.take(parameter, self)
                    ending.rows += rows if is_applied else []
                elif mirror := self._mirrors.get(id(parameter)):
                    names.append(mirror.name)
                    if parameter.requires_grad or parameter.grad is not None:
                        ending.pulled.append(mirror)
                    if is_applied and parameter.grad is not None:
                        session.models.claim(mirror)
                        gradients.append((mirror, parameter.grad))
                elif parameter.numel():
                    raise InvalidError(
                        "give an optimizer further parameters with `add_param_group`"
                    )
            if names:
                session.tuner.send(group["optimizer"], names, self._own_values(place))
        hosts = _devices.to_host([it for _, it in gradients], torch.float32)
        for (mirror, _), host in zip(gradients, hosts, strict=True):
            ending.dense.append((mirror.remote, _tensors.floats(host).ravel()))
        return ending

    def _own_values(self, place: int) -> Settings:
        """Those that the program has set in a group. A scheduler's rate counts whatever it is."""
        schedule, group = _optimizers.schedule_of(self), self.param_groups[place]
        own = _tuning.changes(schedule.given[place], group)
        return {**own, "lr": group["lr"]} if schedule.has_scheduler and "lr" in group else own

    def _follow_swaps(self) -> None:
        """A value that the program has set stays. Any other becomes that of the swap."""
        for place, (group, old) in enumerate(zip(self.param_groups, self._settings, strict=True)):
            new = self._settings_of(group["optimizer"])
            if new is old:
                continue
            own, schedule = self._own_values(place), _optimizers.schedule_of(self)
            swapped = new.keys() - old.keys() | _tuning.changes(old, new).keys()
            for key in swapped & _tuning.changes(new, own).keys():
                warnings.warn(
                    f"a swap has set `{key}` of optimizer `{group['optimizer']}` to {new[key]}, "
                    f"but this program has set {own[key]}, which wins",
                    stacklevel=5,
                )
            for key in old.keys() - new.keys():
                if key in own:
                    warnings.warn(
                        f"optimizer `{group['optimizer']}` has no `{key}` since a swap, so this "
                        f"program's {own[key]} has no effect until a swap brings `{key}` back",
                        stacklevel=5,
                    )
                # Schedulers read the rate.
                elif key != "lr":
                    group.pop(key, None)
            group.update({**new, **own})
            schedule.given[place].update(new)
            schedule.has_outlived_rate |= "lr" in group and "lr" not in new
            self._settings[place] = new


class _ReadOnly(Optimizer):
    """What the code that builds a model gets beside a read-only one. It only names the module."""

    def __init__(self, job: Model, module: nn.Module, optimizer: object = "default") -> None:
        if not isinstance(module, nn.Module):
            raise _arguments.unexpected("a module, whose parameters have names", module)
        self._serving = Serving.of(job)
        torch.optim.Optimizer.__init__(self, [{"params": list(module.parameters())}], {"lr": 0.0})
        self._serving.adopt(module)
        _modules.note(module)
        self.pull()

    def pull(self) -> None:
        self._serving.request(lambda: None, is_strict=False)

    def _refuse(self, *arguments: object, **named: object) -> NoReturn:
        raise InvalidError(f"{self._serving.model} is read-only, so it has no optimizer")

    add_param_group, zero_grad = (
        torch.optim.Optimizer.add_param_group,
        torch.optim.Optimizer.zero_grad,
    )
    step = state_dict = load_state_dict = _refuse
