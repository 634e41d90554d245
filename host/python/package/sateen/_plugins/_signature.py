"""Reads an optimizer's slots and parameters from its function's signature and docstring."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from sateen._errors import InvalidError
from sateen._plugins._tracing import KNOWN

Slots = Iterable[str] | Mapping[str, float | str]


@dataclass(frozen=True)
class Parameter:
    name: str
    help: str
    kind: str
    """As the WIT calls it."""
    default: Any

    def numbers(self) -> list[float]:
        return [float(it) for it in (self.default if self.kind == "numbers" else [self.default])]


@dataclass(frozen=True)
class Slot:
    name: str
    is_per_row: bool
    initial: float | str
    """A number, or the name of the parameter that has it."""


class Signature:
    def __init__(self, function: Callable[..., Any], slots: Slots, row_slots: Slots) -> None:
        self._function = function
        self.slots = self._slots(slots, False) + self._slots(row_slots, True)
        arguments = inspect.signature(function).parameters.values()
        self.known = [it.name for it in arguments if it.name in KNOWN]
        """What it takes of the batch's own facts."""
        own = [it for it in arguments if it.name not in KNOWN]
        self.parameters = [self._parameter(it) for it in own if it.default is not it.empty]
        self.columns = [it.name for it in own if it.default is it.empty]
        """The names of the arguments for the weights, the gradients and the slots."""
        for it in arguments:
            if it.kind not in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY):
                raise self.refusal("it can take no `*args`, `**kwargs` or `/`")
            if it.name in KNOWN and it.default is not it.empty:
                raise self.refusal(f"the job gives `{it.name}`; remove its default, or rename it")
            if it.kind == it.KEYWORD_ONLY and it.name in self.columns:
                raise self.refusal(f"`{it.name}` needs a default, or to be {' or '.join(KNOWN)}")
        self._match_slots()
        if self.columns[0] in ("g", "grad", "gradient"):
            raise self.refusal("the weights come first, and the gradients second")

    def refusal(self, why: str) -> InvalidError:
        code = inspect.unwrap(self._function).__code__
        return InvalidError(f"{code.co_filename}:{code.co_firstlineno}: `{code.co_name}`: {why}")

    def _slots(self, given: Slots, is_per_row: bool) -> list[Slot]:
        if isinstance(given, str):
            raise self.refusal(f'slots are a list, such as ["{given}"]')
        initials = given.items() if isinstance(given, Mapping) else ((it, 0.0) for it in given)
        return [Slot(name, is_per_row, initial) for name, initial in initials]

    def _match_slots(self) -> None:
        names, taken = [it.name for it in self.slots], self.columns[2:]
        if len(self.columns) != 2 + len(names):
            wanted = ", ".join(["weight", "gradient", *map(str, names)])
            raise self.refusal(
                f"with these slots it must take ({wanted}), not ({', '.join(self.columns)}); "
                "name each slot in `slots` or `row_slots`, and give each parameter a default"
            )
        # An argument with a slot's name is that slot. The others get the rest, in their order.
        named = {it.name: it for it in self.slots if it.name in taken}
        rest = (it for it in self.slots if named.get(it.name) is not it)
        self.slots = [named.get(name) or next(rest) for name in taken]
        numbers = {it.name for it in self.parameters if it.kind == "number"}
        for it in self.slots:
            if not isinstance(it.name, str) or it.name in KNOWN:
                raise self.refusal(f"{it.name!r} cannot be a slot's name")
            if not (
                it.initial in numbers if isinstance(it.initial, str) else _is_number(it.initial)
            ):
                raise self.refusal(f"`{it.name}` must start at a number, or at a parameter's name")

    def _parameter(self, argument: inspect.Parameter) -> Parameter:
        name, default = argument.name, argument.default
        if isinstance(default, bool):
            kind = "boolean"
        elif _is_number(default):
            # Nobody who writes `weight_decay=0` means whole numbers only.
            kind = "integer" if argument.annotation in (int, "int") else "number"
        elif isinstance(default, tuple | list) and all(map(_is_number, default)):
            kind = "numbers"
        else:
            raise self.refusal(
                f"the default of `{name}` must be a finite number, a bool or a tuple of numbers"
            )
        return Parameter(name, _help(inspect.getdoc(self._function) or "", name), kind, default)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _help(docstring: str, name: str) -> str:
    """From `name: text`, also with a type or `:param`, and the indented lines below it."""
    start = rf"^( *)(?::param |[-*] )?`?{name}`?(?: \(.*?\))?(?: :.*|:)"
    found = re.search(rf"{start}(.*(?:\n\1 +.+)*)", docstring, re.MULTILINE)
    return " ".join(found[2].split()) if found else ""
