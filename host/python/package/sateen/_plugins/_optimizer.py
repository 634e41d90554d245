"""`@sateen.optimizer`: a function that runs on NumPy's arrays, or is traced for the servers."""

import functools
import json
import linecache
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._plugins._signature import Signature, Slots
from sateen._plugins._tracing import KNOWN, Level, Trace, Untraceable

Function = Callable[..., Any]

_PACKAGE = f"{Path(__file__).parents[1]}/"
_STANDARD = f"{Path(linecache.__file__).parent}/"

_outer_facts: ContextVar[Callable[[str], Any] | None] = ContextVar("facts", default=None)
"""While an optimizer's function runs, it gives the batch's step and its other facts by name."""


class Optimizer:
    """What `@sateen.optimizer` makes of a function. Give it to `job.swap`, or call it."""

    __name__: str

    def __init__(self, function: Function, slots: Slots, row_slots: Slots) -> None:
        self._function, self._signature = function, Signature(function, slots, row_slots)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """One update of (weight, gradient, *slots), in float32. It changes none of its arguments.

        An array of two dimensions is a table's rows, and any other is a dense tensor. A slot that
        is left out has its initial value. `step`, `updates` and `sparse` can be given by name.
        """
        own = self._signature
        values = {it.name: it.default for it in own.parameters}
        if unknown := named.keys() - {*values, *KNOWN, *own.columns}:
            raise own.refusal(f"it has no parameter `{min(unknown)}`")
        given = dict(zip(own.columns, arrays, strict=False)) | named
        if len(arrays) > len(own.columns) or not given.keys() >= {*own.columns[:2]}:
            raise own.refusal(f"it takes ({', '.join(own.columns)})")
        values |= {name: named[name] for name in values.keys() & named}
        if (outer := _outer_facts.get()) is not None:
            # Another optimizer builds on this one.
            if lacking := [it for it in own.columns if it not in given]:
                raise own.refusal(f"within another optimizer it needs its slot `{lacking[0]}`")
            facts = {it: named[it] if it in named else outer(it) for it in own.known}
            return self._function(**{it: +given[it] for it in own.columns}, **values, **facts)
        shape = np.shape(given[own.columns[0]])
        is_sparse = given.get("sparse", len(shape) == 2)
        width = shape[-1] if is_sparse else 1
        rows = int(np.prod(shape)) // width
        step = given.get("step", given.get("updates", 1) - 1)
        known = {"step": step, "updates": given.get("updates", step + 1)}
        known |= {"sparse": is_sparse, "width": width}

        widths = [width, width, *(1 if it.is_per_row else width for it in own.slots)]
        initials = [0, 0, *(values.get(str(it.initial), it.initial) for it in own.slots)]
        columns = {
            name: _column(given.get(name, initial), rows, size)
            for name, initial, size in zip(own.columns, initials, widths, strict=True)
        }
        with np.errstate(all="ignore"):
            result = self._run(columns | values, known.__getitem__)
        del widths[1]
        new = tuple(
            np.array(np.broadcast_to(it, (rows, size)), "f").reshape(
                shape if size == width else (*shape[:-1], 1)
            )
            for it, size in zip(self._results(result), widths, strict=True)
        )
        return new if isinstance(result, tuple | list) else new[0]

    def _run(self, arguments: dict[str, Any], fact: Callable[[str], Any]) -> Any:
        token = _outer_facts.set(fact)
        try:
            return self._function(**arguments, **{it: fact(it) for it in self._signature.known})
        finally:
            _outer_facts.reset(token)

    def _results(self, result: object) -> list[Any]:
        results = list(result) if isinstance(result, tuple | list) else [result]
        names = [self._signature.columns[0], *self._signature.columns[2:]]
        if len(results) != len(names) or any(it is None for it in results):
            raise self._signature.refusal(f"it must end with `return {', '.join(names)}`")
        return results

    def _graph(self) -> str:
        """Raises `InvalidError` with the line that cannot be traced."""
        try:
            # The second time shows what would otherwise be frozen without a word.
            (graph, trace, outputs), (again, *_) = self._trace(), self._trace()
        except InvalidError:
            raise
        except Exception as error:
            raise InvalidError(located(error, str(self._signature.refusal("")))) from None
        if graph != again:
            raise self._signature.refusal(
                "it computes something else in each call, and the servers would repeat one of "
                "them. Keep state in slots, count with `updates`, and draw no random numbers"
            )
        if not all(self._agrees(trace, outputs, flipped) for flipped in self._flags()):
            raise self._signature.refusal(
                "it computes something else when it is traced than on arrays. It must not ask what "
                "an argument is, with `is`, `isinstance` or `try`; write ops.where(flag, a, b)"
            )
        return graph

    def _flags(self) -> list[str]:
        return [
            "",
            "sparse",
            *(it.name for it in self._signature.parameters if it.kind == "boolean"),
        ]

    def _agrees(self, trace: Trace, outputs: list[int], flipped: str) -> bool:
        """Whether the graph gives what the function does, with the flag `flipped` turned around."""
        own, random = self._signature, np.random.default_rng(0)
        widths = [3, 3, *(1 if it.is_per_row else 3 for it in own.slots)]
        columns = [random.uniform(-1 if at < 2 else 0, 1, (8, it)) for at, it in enumerate(widths)]
        facts = {"step": 6, "updates": 7, "sparse": flipped != "sparse", "width": 3}
        values = {
            it.name: not it.default if it.name == flipped else it.default for it in own.parameters
        }
        scalars = np.hstack([*(facts[it] for it in KNOWN), *values.values()]).tolist()
        arguments = {name: it.copy() for name, it in zip(own.columns, columns, strict=True)}
        with np.errstate(all="ignore"):
            try:
                expected = self._results(self._run(arguments | values, facts.__getitem__))
            except (ArithmeticError, TypeError):
                # Python's numbers raise where the servers' give infinity or NaN.
                return True
            nodes = trace.compute(columns, scalars)
            pairs = zip((nodes[it] for it in outputs), expected, strict=True)
            # Rounding can put a few values on the other side of a comparison.
            return all(
                np.isclose(a, b, 1e-5, 1e-6, equal_nan=True).mean() > 0.8 or np.isnan(a).any()
                for a, b in pairs
            )

    def _trace(self) -> tuple[str, Trace, list[int]]:
        own, trace = self._signature, Trace()
        levels = [Level.ROW if it.is_per_row else Level.ELEMENT for it in own.slots]
        arguments: dict[str, Any] = {}
        for place, level in enumerate([Level.ELEMENT, Level.ELEMENT, *levels]):
            arguments[own.columns[place]] = trace.add("column", place, level)
        places, count = {}, 0
        for it in own.parameters:
            places[it.name], count = count, count + len(it.numbers())
            scalars = tuple(
                trace.add("scalar", len(KNOWN) + place, Level.BATCH, it.kind == "boolean")
                for place in range(places[it.name], count)
            )
            arguments[it.name] = scalars if it.kind == "numbers" else scalars[0]
        outputs = [trace.lift(it) for it in self._results(self._run(arguments, trace.known))]
        for slot, output in zip(own.slots, outputs[1:], strict=True):
            if slot.is_per_row and output.level == Level.ELEMENT:
                raise own.refusal(
                    f"the slot `{slot.name}` has one value for each row, and gets one for each "
                    "weight; write ops.row_mean(x), ops.row_sum(x) or ops.row_max(x)"
                )
        slots = [
            (it.name, it.is_per_row, 0, places[it.initial])
            if isinstance(it.initial, str)
            else (it.name, it.is_per_row, float(it.initial), None)
            for it in own.slots
        ]
        parameters = [(it.name, it.help, it.kind, it.numbers()) for it in own.parameters]
        graph = {"parameters": parameters, "slots": slots, "nodes": trace.nodes()}
        results = [it.place for it in outputs]
        return json.dumps(graph | {"outputs": results}), trace, results

    def __repr__(self) -> str:
        return f"<sateen.optimizer {self.__name__}>"


def _column(value: ArrayLike, rows: int, width: int) -> Floats:
    column = np.array(value, np.float32)
    return column.reshape(rows, width) if column.ndim else np.full((rows, width), column)


def located(error: BaseException, fallback: str) -> str:
    """The message of an error in the user's code, after the last of the user's lines."""
    why = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename}:{error.lineno}: {error.msg}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file, line = frame.filename, frame.lineno or 0
        is_library = "-packages/" in file or file.startswith(("<frozen", _PACKAGE, _STANDARD))
        if not is_library:
            return f"{file}:{line}: {why}\n    {linecache.getline(file, line).strip()}".rstrip()
    return fallback + why


@overload
def optimizer(function: Function, /, *, slots: Slots = (), row_slots: Slots = ()) -> Optimizer: ...
@overload
def optimizer(*, slots: Slots = (), row_slots: Slots = ()) -> Callable[[Function], Optimizer]: ...
def optimizer(
    function: Function | None = None, /, *, slots: Slots = (), row_slots: Slots = ()
) -> Optimizer | Callable[[Function], Optimizer]:
    """Makes an optimizer of a function from (weight, gradient, *slots) to (weight, *slots).

    `slots` have a value for each weight, and `row_slots` one for each row. Both are names that
    start at 0, or map each name to its initial value. Arguments with defaults are the parameters.
    Those called `step`, `updates`, `sparse` and `width` get these facts of the batch.
    """
    if function is None:
        return lambda function: Optimizer(function, slots, row_slots)
    if not callable(function):
        raise InvalidError(f"write `@sateen.optimizer(slots={function!r})`")
    return Optimizer(function, slots, row_slots)
