"""Sends the values of a group of parameters, such as its rate, with the steps."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sateen import _native
from sateen._errors import InvalidError

Settings = dict[str, Any]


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
        self._known: dict[str, tuple[Settings, list[str], int]] = {}
        self._sent: dict[str, dict[str, list[float]]] = {}
        """By the names of tables and tensors."""

    def settings(self, optimizer: str) -> Settings:
        """Those of the job file or the last swap. The same object stands for the same version."""
        return self._describe(optimizer)[0]

    def slots(self, optimizer: str) -> list[str]:
        return self._describe(optimizer)[1]

    def send(self, optimizer: str, names: Sequence[str], values: Mapping[str, Any]) -> None:
        """From now on, those of `values` that the plugin has a parameter for replace its own."""
        tuning = {}
        settings = self.settings(optimizer)
        for key, value in changes(settings, values).items():
            if (new := numbers(value)) is None or numbers(settings[key]) is None:
                raise InvalidError(
                    f"optimizer `{optimizer}`: `{key}` cannot go from {settings[key]!r} to "
                    f"{value!r} with a step, which carries only numbers; use `sateen swap`"
                )
            tuning[key] = new
        if outdated := [it for it in names if self._sent.get(it, {}) != tuning]:
            self._native.tune(optimizer, outdated, tuning)
            self._sent.update(dict.fromkeys(outdated, tuning))

    def follow(self, optimizer: str, table: str, first: Settings, group: Settings) -> None:
        """Has a table follow what has changed in the group of a local optimizer since `first`.

        The two optimizers can differ. So the rate keeps its ratio, and any other value follows only
        if both began with the same.
        """
        settings, values = self.settings(optimizer), {}
        shared = {key: it for key, it in first.items() if key in settings}
        for key, value in changes(shared, group).items():
            if _is_close(first[key], settings[key]) or (key == "lr" and not first[key]):
                values[key] = value
            elif key == "lr":
                values[key] = settings[key] * float(value) / first[key]
        self.send(optimizer, [table], values)

    def _describe(self, optimizer: str) -> tuple[Settings, list[str], int]:
        known = self._known.get(optimizer)
        if known is None or known[2] < self._native.swaps():
            swaps = self._native.swaps()
            text, slots, _ = self._native.optimizer(optimizer)
            settings = {
                k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
            }
            known = self._known[optimizer] = settings, slots, swaps
        return known
