"""Records what a function computes, as the graph that host/plugin/kit/src/traced compiles.

A traced value does what a NumPy array would, or it refuses and says what to write.
"""

import enum
import functools
import struct
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np

MOST_NODES = 1000
KNOWN = ("step", "updates", "sparse", "width")
"""What every batch tells. The parameters' values follow these."""

_COMPARISONS = {"less", "less_equal", "equal", "not_equal"}
_ROW_WORDS = {
    "sum": "ops.row_sum(x)",
    "mean": "ops.row_mean(x)",
    "max": "ops.row_max(x)",
    "min": "ops.row_min(x)",
    "norm": "ops.sqrt(ops.row_sum(x * x))",
    "clamp": "ops.clip(x, low, high)",
    "pow": "x ** y",
    "shape": "an argument called `width`",
    "size": "an argument called `width`",
    "astype": "`1.0 * x` to turn a truth into a number",
    "float": "`1.0 * x` to turn a truth into a number",
    "copy": "`+x`",
    "clone": "`+x`",
}


class Untraceable(Exception):
    """Its message says what to write instead."""


class Level(enum.IntEnum):
    """What a value has one number for."""

    BATCH = 0
    ROW = 1
    ELEMENT = 2


class Trace:
    def __init__(self) -> None:
        self._places: dict[tuple[str, Any], int] = {}

    def nodes(self) -> list[dict[str, object]]:
        return [{kind: content} for kind, content in self._places]

    def compute(self, columns: list[Any], scalars: list[float]) -> list[Any]:
        """The value of each node, as NumPy computes it in 64 bits."""
        values: list[Any] = []
        for kind, content in self._places:
            if kind == "constant":
                value = struct.unpack("d", struct.pack("Q", content))[0]
            elif kind in ("scalar", "column"):
                value = (scalars if kind == "scalar" else columns)[content]
            else:
                name, own = content[0], [values[it] for it in content[1]]
                if kind == "reduce":
                    value = getattr(np, name).reduce(own[0], -1, keepdims=True)
                else:
                    value = (
                        np.where(own[2], *own[:2]) if name == "where" else getattr(np, name)(*own)
                    )
            values.append(np.asarray(value, np.float64))
        return values

    def add(self, kind: str, content: object, level: Level, is_truth: bool = False) -> "Traced":
        place = self._places.setdefault((kind, content), len(self._places))
        if place >= MOST_NODES:
            raise Untraceable(f"an optimizer can have at most {MOST_NODES:,} operations")
        return Traced(self, place, level, is_truth)

    def known(self, name: str) -> "Traced":
        return self.add("scalar", KNOWN.index(name), Level.BATCH, name == "sparse")

    def lift(self, value: Any) -> "Traced":
        if isinstance(value, Traced):
            if value.trace is not self:
                raise Untraceable("a value was kept from an earlier call; keep all state in slots")
            return value
        if isinstance(value, np.ndarray | np.generic) and np.ndim(value) == 0:
            value = value.item()
        if not isinstance(value, Real):
            why = "; the same rule must fit rows of any width" if np.ndim(value) else ""
            raise Untraceable(f"it needs a Python number here, not {type(value).__name__}{why}")
        (bits,) = struct.unpack("Q", struct.pack("d", value))
        return self.add("constant", bits, Level.BATCH, isinstance(value, bool))


def apply(name: str, *values: object) -> "Traced":
    """One of the kernel's operations. They have the names of NumPy's."""
    trace = next(it.trace for it in values if isinstance(it, Traced))
    own = [trace.lift(it) for it in values]
    level, are_truths = max(it.level for it in own), all(it.is_truth for it in own)
    if are_truths and level > Level.BATCH and name in ("add", "subtract", "negative"):
        raise Untraceable("NumPy does not count with truths; write `1.0 * (x > 0)` for a number")
    is_choice = name in ("minimum", "maximum", "where", "multiply", "absolute")
    is_truth = name in _COMPARISONS or (are_truths and is_choice)
    return trace.add("apply", (name, tuple(it.place for it in own)), level, is_truth)


def reduce(name: str, value: "Traced") -> "Traced":
    if value.level < Level.ELEMENT:
        return +value
    return value.trace.add("reduce", (name, (value.place,)), Level.ROW)


def truth(value: Any) -> Any:
    return value if isinstance(value, Traced) and value.is_truth else value != 0


def _power(base: Any, exponent: Any) -> "Traced":
    """The usual exponents need no call of a library."""
    size = abs(float(exponent)) if isinstance(exponent, Real) else 0
    if size not in (0.5, 1, 2, 3, 4):
        return apply("power", base, exponent)
    result = apply("sqrt", base) if size == 0.5 else +base
    for _ in range(int(2 * size) // 2 - 1):
        result = apply("multiply", result, base)
    return result if exponent > 0 else apply("divide", 1, result)


def _logical(name: str, *values: Any) -> "Traced":
    trace = next(it.trace for it in values if isinstance(it, Traced))
    if not all(trace.lift(it).is_truth for it in values):
        raise Untraceable("`&`, `|` and `^` join comparisons, each in brackets: (x > 0) & (x < 1)")
    return apply(name, *values)


def _where(condition: Any, chosen: Any, other: Any) -> "Traced":
    return apply("where", chosen, other, truth(condition))


def _remainder(a: Any, b: Any) -> "Traced":
    """With the sign of `b`, where `fmod` has that of `a`."""
    rest: Any = apply("fmod", a, b)
    return _where((rest != 0) & ((rest < 0) ^ (rest.trace.lift(b) < 0)), rest + b, rest)


def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


_KERNEL = (
    "add subtract multiply divide minimum maximum less less_equal equal not_equal negative "
    "absolute sqrt floor exp expm1 log log1p tanh cos"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(apply, name) for name in _KERNEL.split()},
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "power": _power,
    "square": lambda x: x * x,
    "sign": lambda x: _where(x > 0, 1, _where(x < 0, -1, 0 * x)),
    "floor_divide": lambda a, b: apply("floor", (a - _remainder(a, b)) / b + 0.5),
    "remainder": _remainder,
    "bitwise_and": functools.partial(_logical, "minimum"),
    "bitwise_or": functools.partial(_logical, "maximum"),
    "bitwise_xor": functools.partial(_logical, "not_equal"),
    "logical_not": lambda x: x == 0,
    "where": _where,
    "clip": _clip,
}
"""By their names in NumPy."""


def call(name: str, *values: Any) -> Any:
    """Traces one of `FUNCTIONS`, or computes it if no value is traced."""
    if any(isinstance(it, Traced) for it in values):
        return FUNCTIONS[name](*values)
    result = getattr(np, name)(*values)
    # One of NumPy's own 64-bit numbers would widen every array that it meets.
    return result if np.ndim(result) else result.item()


def _refuse(name: str) -> NoReturn:
    from sateen import ops

    name = name.rstrip("_")
    words = _ROW_WORDS.get(name, f"ops.{name}(x)" if name in ops.__all__ else None)
    advice = f"write {words}" if words else f"`sateen.ops` has {', '.join(ops.__all__[1:])}"
    if "ops.row_" in (words or ""):
        advice += (
            " for a table's row. In a dense tensor each weight is a row, "
            "and nothing can be computed over a whole tensor"
        )
    raise Untraceable(f"`{name}` cannot be traced; {advice}")


class Traced:
    """Stands for the weights, or for anything else that is known only when the job runs."""

    def __init__(self, trace: Trace, place: int, level: Level, is_truth: bool) -> None:
        self.trace, self.place, self.level, self.is_truth = trace, place, level, is_truth

    def __pos__(self) -> "Traced":
        return Traced(self.trace, self.place, self.level, self.is_truth)

    def __neg__(self) -> "Traced":
        return apply("negative", self)

    def __abs__(self) -> "Traced":
        return apply("absolute", self)

    def __invert__(self) -> "Traced":
        if not self.is_truth or self.level == Level.BATCH:
            raise Untraceable("`~` of this would be a number in Python; write ops.logical_not(x)")
        return apply("equal", self, 0)

    def __bool__(self) -> NoReturn:
        raise Untraceable(
            "this value is known only when the job runs, so Python cannot branch on it. For `if`, "
            "write ops.where(condition, a, b); for `max` and `min`, ops.maximum and ops.minimum; "
            "for `and`, `or` and `not`, `&`, `|` and ops.logical_not"
        )

    def __float__(self) -> NoReturn:
        raise Untraceable(
            "this value is known only when the job runs, so it is no Python number. For `math`, "
            "write the function of `sateen.ops`, such as ops.sqrt(x). A loop needs a fixed count"
        )

    __index__ = __int__ = __float__

    def __getitem__(self, *_: object) -> NoReturn:
        raise Untraceable(
            "a traced value has no elements to pick or count. Write ops.where(condition, a, b) "
            "for a mask, ops.row_sum(x) for a sum, or an argument called `width` for a length"
        )

    __setitem__ = __len__ = __iter__ = __matmul__ = __getitem__

    def __array__(self, *_: object, **__: object) -> NoReturn:
        _refuse("array")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(name)

    def __array_ufunc__(self, function: np.ufunc, how: str, *values: object, **more: object) -> Any:
        if how != "__call__" or more or function.__name__ not in FUNCTIONS:
            _refuse(function.__name__)
        return call(function.__name__, *values)

    def __array_function__(self, function: Any, _: object, values: Any, more: object) -> Any:
        if more or len(values) != 3 or function.__name__ not in FUNCTIONS:
            _refuse(function.__name__)
        return call(function.__name__, *values)

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        _refuse(function.__name__)


def _define(method: str, name: str, is_arithmetic: bool) -> None:
    def in_place(self: Traced, other: object) -> Traced:
        result: Traced = call(name, self, other)
        if self.level == Level.BATCH:
            return result
        # As with an array, every other name of this value sees the change.
        vars(self).update(vars(result))
        return self

    setattr(Traced, f"__{method}__", lambda self, other: call(name, self, other))
    if is_arithmetic:
        setattr(Traced, f"__r{method}__", lambda self, other: call(name, other, self))
        setattr(Traced, f"__i{method}__", in_place)


_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_ORDER = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
for _method, _name in (_ARITHMETIC | _ORDER).items():
    _define(_method, _name, _method in _ARITHMETIC)
