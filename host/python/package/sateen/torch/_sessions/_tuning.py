"""Sends the values of a group of parameters, such as its rate, with the steps."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sateen import _native
from sateen._errors import InvalidError

Settings = dict[str, Any]

_ADOPTED = {"lr", "lr_decay", "eps", "betas", "alpha"}
"""The values of `torch.optim` that mean the same for rows, and need no further slot."""


class _Description(NamedTuple):
    settings: Settings
    slots: list[str]
    swaps: int
    bare_plugin: str | None
    """The plugin, if neither the job file nor a swap has given it values."""


def numbers(value: object) -> list[float] | None:
    """A setting as it travels, or None if it is no number, flag or list of numbers."""
    items: Any = value if isinstance(value, list | tuple) else [value]
    try:
        if any(isinstance(it, str) for it in items):
            return None
        return [float(it.detach() if isinstance(it, Tensor) else it) for it in items]
    except (TypeError, ValueError, RuntimeError):
        return None


def _is_same(value: object, other: object) -> bool:
    if value is other:
        return True
    ours, theirs = numbers(value), numbers(other)
    return value == other if ours is None and theirs is None else ours == theirs


def changes(before: Settings, now: Mapping[str, Any]) -> Settings:
    """The values that `now` has for keys of `before`, where they differ."""
    return {
        key: now[key] for key, it in before.items() if key in now and not _is_same(it, now[key])
    }


def _is_close(value: object, other: object) -> bool:
    ours, theirs = numbers(value), numbers(other)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours, theirs, strict=True))


class Tuner:
    def __init__(self, native: _native.Job) -> None:
        self._native = native
        self._known: dict[str, _Description] = {}
        self._sent: dict[str, tuple[dict[str, list[float]], Settings]] = {}
        """By the names of tables and tensors, with the settings of the plugin that checked them."""
        self._last_rates: dict[str, Any] = {}
        """Each optimizer's `lr`, from the last of its plugins that had one."""
        self._warned: set[str] = set()

    def settings(self, optimizer: str) -> Settings:
        """Those of the job file or the last swap. The same object stands for the same version."""
        return self._describe(optimizer).settings

    def slots(self, optimizer: str) -> list[str]:
        return self._describe(optimizer).slots

    def send(self, optimizer: str, names: Sequence[str], values: Mapping[str, Any]) -> None:
        """From now on, `values` replace those of any plugin that has such parameters."""
        tuning, settings = {}, self.settings(optimizer)
        for key, value in values.items():
            own, new = settings.get(key, value), numbers(value)
            if new is not None and numbers(own) is not None:
                tuning[key] = new
            elif not _is_same(own, value):
                raise InvalidError(
                    f"optimizer `{optimizer}`: `{key}` cannot go from {own!r} to "
                    f"{value!r} with a step, which carries only numbers; use `sateen swap`"
                )
        if outdated := [
            it for it in names if self._sent.get(it, ({}, settings)) != (tuning, settings)
        ]:
            self._native.tune(optimizer, outdated, tuning)
            self._sent.update(dict.fromkeys(outdated, (tuning, settings)))

    def follow(
        self, optimizer: str, table: str, local: Optimizer, first: Settings, group: Settings
    ) -> None:
        """Has a table follow its group in a `local` optimizer.

        A value follows if the job's is the group's `first` or the optimizer's default, or if the
        job has the same algorithm and no values. Otherwise only the rate keeps its ratio.
        A `maximize` that is set always follows, or the rows would pull against the dense weights.
        """
        values: Settings = {}
        settings, _, _, bare_plugin = self._describe(optimizer)
        kind = type(local).__name__
        adopts = bare_plugin == kind.lower().removeprefix("sparse")
        if bare_plugin and not adopts:
            self._warn_once(
                f"the job's optimizer `{optimizer}` trains the rows, with `{bare_plugin}` at its "
                f"default rate, and not with this `{kind}`; give the job "
                f"`optimizers.{optimizer}` with a `plugin` and an `lr` in `params`"
            )
        if group.get("maximize"):
            if "maximize" not in settings:
                raise InvalidError(
                    f"the job's optimizer `{optimizer}` updates the rows of table `{table}`, and "
                    "has no `maximize`; minimize the negated objective instead"
                )
            values["maximize"] = True
        if optimizer in self._last_rates:
            settings = {**settings, "lr": self._last_rates[optimizer]}
        for key, own in settings.items():
            if key not in group or key not in first:
                continue
            is_shared = any(_is_close(it.get(key), own) for it in (first, local.defaults))
            if is_shared or (adopts and key in _ADOPTED) or (key == "lr" and not first[key]):
                if not _is_close(group[key], own):
                    values[key] = group[key]
            elif key == "lr":
                if not _is_same(group[key], first[key]):
                    values[key] = own * float(group[key]) / first[key]
            elif key in ("weight_decay", "momentum") and group[key] and not own:
                self._warn_once(
                    f"the rows of table `{table}` get no `{key}`, since the job's optimizer "
                    f"`{optimizer}` updates them; give it `{key}` in the job file"
                )
        self.send(optimizer, [table], values)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _describe(self, optimizer: str) -> _Description:
        known = self._known.get(optimizer)
        if known is None or known.swaps < self._native.swaps():
            swaps = self._native.swaps()
            text, slots, _, bare_plugin = self._native.optimizer(optimizer)
            settings = {
                k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
            }
            known = self._known[optimizer] = _Description(settings, slots, swaps, bare_plugin)
            if "lr" in settings:
                self._last_rates[optimizer] = settings["lr"]
        return known
