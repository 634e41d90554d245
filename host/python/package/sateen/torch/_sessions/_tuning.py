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

_Numbers = dict[str, list[float]]
_Derived = tuple[str, dict[str, tuple[list[float], list[float]]], float]
"""A plugin, its values with what replaces them, and the factor for the rate of any other."""


class _Description(NamedTuple):
    plugin: str
    settings: Settings
    defaulted: set[str]
    """The settings that neither the job file nor a swap has given."""
    slots: list[str]
    swaps: int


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


def _as_numbers(optimizer: str, settings: Settings, values: Mapping[str, Any]) -> _Numbers:
    result = {}
    for key, value in values.items():
        own, new = settings.get(key, value), numbers(value)
        if new is not None and numbers(own) is not None:
            result[key] = new
        elif not _is_same(own, value):
            raise InvalidError(
                f"optimizer `{optimizer}`: `{key}` cannot go from {own!r} to "
                f"{value!r} with a step, which carries only numbers; use `sateen swap`"
            )
    return result


class Tuner:
    def __init__(self, native: _native.Job) -> None:
        self._native = native
        self._known: dict[str, _Description] = {}
        self._sent: dict[str, tuple[_Numbers, _Derived | None, Settings]] = {}
        """By the names of tables and tensors, with the settings of the plugin that checked them."""
        self._warned: set[str] = set()

    def settings(self, optimizer: str) -> Settings:
        """Those of the job file or the last swap. The same object stands for the same version."""
        return self._describe(optimizer).settings

    def slots(self, optimizer: str) -> list[str]:
        return self._describe(optimizer).slots

    def send(
        self,
        optimizer: str,
        names: Sequence[str],
        values: Mapping[str, Any],
        derived: _Derived | None = None,
    ) -> None:
        """From now on, `values` replace those of any plugin that has such parameters."""
        settings = self.settings(optimizer)
        sent = _as_numbers(optimizer, settings, values), derived, settings
        if outdated := [it for it in names if self._sent.get(it, ({}, None, settings)) != sent]:
            self._native.tune(optimizer, outdated, sent[0], derived)
            self._sent.update(dict.fromkeys(outdated, sent))

    def follow(
        self, optimizer: str, table: str, local: Optimizer, first: Settings, group: Settings
    ) -> None:
        """Has a table follow its group in a `local` optimizer, which began with `first`.

        The rate keeps its ratio to the local one, unless it is among the values that are taken.
        A `maximize` that is set always follows, or the rows would pull against the dense weights.
        """
        plugin, settings, *_ = self._describe(optimizer)
        values: Settings = {}
        if group.get("maximize"):
            if "maximize" not in settings:
                raise InvalidError(
                    f"the job's optimizer `{optimizer}` updates the rows of table `{table}`, and "
                    "has no `maximize`; minimize the negated objective instead"
                )
            values["maximize"] = True
        factor = 1.0
        if "lr" in group and "lr" in first:
            if first["lr"]:
                factor = float(group["lr"]) / first["lr"]
            else:
                values["lr"] = group["lr"]
        taken = _as_numbers(optimizer, settings, self._taken(optimizer, table, local, first, group))
        replacements = {
            key: (numbers(settings[key]) or [], new)
            for key, new in taken.items()
            if not _is_close(new, settings[key]) or (key == "lr" and factor != 1)
        }
        derived = (plugin, replacements, factor) if replacements or factor != 1 else None
        self.send(optimizer, [table], values, derived)

    def _taken(
        self, optimizer: str, table: str, local: Optimizer, first: Settings, group: Settings
    ) -> Settings:
        """The group's values that replace the job's, with a warning of those that cannot.

        A value is taken if the job's is the group's `first` or the optimizer's default, or if the
        job has the same algorithm and leaves the value out.
        """
        plugin, settings, defaulted, *_ = self._describe(optimizer)
        kind, taken = type(local).__name__, {}
        is_alike = plugin == kind.lower().removeprefix("sparse")
        if "lr" in defaulted and not is_alike:
            self._warn_once(
                f"the job's optimizer `{optimizer}` trains the rows with `{plugin}`, not with this "
                f"`{kind}`, and has been given no rate; give the job `optimizers.{optimizer}` with "
                "a `plugin` and an `lr` in `params`"
            )
        for key, own in settings.items():
            if key not in group or key == "maximize":
                continue
            value, is_left_out = group[key], is_alike and key in defaulted
            is_shared = any(_is_close(it.get(key), own) for it in (first, local.defaults))
            # Where a plugin decays the rows by default, the script says by how much.
            if is_shared or (is_left_out and (key in _ADOPTED or (key == "weight_decay" and own))):
                taken[key] = value
            elif key in ("weight_decay", "momentum") and value and not own:
                self._warn_once(
                    f"the rows of table `{table}` get no `{key}`, since the job's optimizer "
                    f"`{optimizer}` updates them; give it `{key}` in the job file"
                )
            elif is_left_out and not _is_same(value, own):
                self._warn_once(
                    f"the rows of table `{table}` have `{key}={own}`, not `{value}`, since the "
                    f"job's optimizer `{optimizer}` updates them; give it `{key}` in the job file"
                )
        return taken

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _describe(self, optimizer: str) -> _Description:
        known, swaps = self._known.get(optimizer), self._native.swaps()
        if known is None or known.swaps < swaps:
            plugin, text, defaulted, slots = self._native.optimizer(optimizer)
            settings = {
                k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
            }
            known = self._known[optimizer] = _Description(plugin, settings, defaulted, slots, swaps)
        return known
