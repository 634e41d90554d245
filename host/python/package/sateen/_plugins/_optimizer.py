"""`@sateen.optimizer`: a function that runs on NumPy's arrays, or is traced for the servers."""

import functools
import json
import linecache
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from sateen._arguments import Floats
from sateen._errors import InvalidError
from sateen._plugins._signature import Signature, Slots
from sateen._plugins._tracing import KNOWN, Level, Trace, Traced, Untraceable

Function = Callable[..., Any]

_PACKAGE = f"{Path(__file__).parents[1]}/"
_STANDARD = f"{Path(linecache.__file__).parent}/"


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
        if any(isinstance(it, Traced) for it in arrays):
            # Another optimizer builds on this one.
            trace = next(it.trace for it in arrays if isinstance(it, Traced))
            known = {it: trace.known(it) for it in own.known}
            copies = (+it for it in arrays)
            return self._function(**dict(zip(own.columns, copies, strict=False)), **known | named)
        if unknown := named.keys() - {*values, *KNOWN, *own.columns}:
            raise own.refusal(f"it has no parameter `{min(unknown)}`")
        given = dict(zip(own.columns, arrays, strict=False)) | named
        if len(arrays) > len(own.columns) or not given.keys() >= {*own.columns[:2]}:
            raise own.refusal(f"it takes ({', '.join(own.columns)})")
        values |= {name: named[name] for name in values.keys() & named}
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
            result = self._function(**columns, **values, **{it: known[it] for it in own.known})
        del widths[1]
        new = tuple(
            np.array(np.broadcast_to(it, (rows, size)), "f").reshape(
                shape if size == width else (*shape[:-1], 1)
            )
            for it, size in zip(self._results(result), widths, strict=True)
        )
        return new if isinstance(result, tuple | list) else new[0]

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
            graph, again = self._trace(), self._trace()
        except InvalidError:
            raise
        except Exception as error:
            raise InvalidError(located(error, str(self._signature.refusal("")))) from None
        if graph != again:
            raise self._signature.refusal(
                "it computes something else in each call, and the servers would repeat one of "
                "them. Keep state in slots, count with `updates`, and draw no random numbers"
            )
        return graph

    def _trace(self) -> str:
        own, trace = self._signature, Trace()
        levels = [Level.ROW if it.is_per_row else Level.ELEMENT for it in own.slots]
        arguments: dict[str, Any] = {it: trace.known(it) for it in own.known}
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
        outputs = [trace.lift(it) for it in self._results(self._function(**arguments))]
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
        return json.dumps(graph | {"outputs": [it.place for it in outputs]})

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
