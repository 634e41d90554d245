"""The functions of an optimizer in Python. They take traced values, NumPy's arrays and numbers."""

from typing import Any, TypeAlias

import numpy as np

from sateen._plugins._tracing import Level, Traced, call, reduce

__all__ = [
    "Value",
    "abs",
    "clip",
    "cos",
    "exp",
    "expm1",
    "floor",
    "log",
    "log1p",
    "logical_not",
    "maximum",
    "minimum",
    "power",
    "row_max",
    "row_mean",
    "row_min",
    "row_sum",
    "rsqrt",
    "sign",
    "sqrt",
    "square",
    "tanh",
    "where",
]

Value: TypeAlias = Any
"""A number for each weight, for each row or for the whole batch. An array is (rows, width)."""


def abs(x: Value) -> Value:
    return call("absolute", x)


def sign(x: Value) -> Value:
    """1, -1, or 0 for 0."""
    return call("sign", x)


def floor(x: Value) -> Value:
    return call("floor", x)


def square(x: Value) -> Value:
    return call("square", x)


def sqrt(x: Value) -> Value:
    return call("sqrt", x)


def rsqrt(x: Value) -> Value:
    return call("divide", 1, sqrt(x))


def exp(x: Value) -> Value:
    return call("exp", x)


def expm1(x: Value) -> Value:
    return call("expm1", x)


def log(x: Value) -> Value:
    return call("log", x)


def log1p(x: Value) -> Value:
    return call("log1p", x)


def tanh(x: Value) -> Value:
    return call("tanh", x)


def cos(x: Value) -> Value:
    return call("cos", x)


def logical_not(x: Value) -> Value:
    return call("logical_not", x)


def power(base: Value, exponent: Value) -> Value:
    return call("power", 1.0 * base, exponent)


def minimum(a: Value, b: Value) -> Value:
    return call("minimum", a, b)


def maximum(a: Value, b: Value) -> Value:
    return call("maximum", a, b)


def clip(x: Value, low: Value, high: Value) -> Value:
    return call("clip", x, low, high)


def where(condition: Value, chosen: Value, other: Value) -> Value:
    """Both are computed, and the one that is not taken may be infinite or NaN."""
    return call("where", condition, chosen, other)


def _over_rows(name: str, x: Value) -> Value:
    if isinstance(x, Traced):
        return reduce(name, call("multiply", 1, x) if x.is_truth else x)
    if np.ndim(x) == 0:
        return x
    x = np.asarray(x)
    return getattr(np, name).reduce(x.astype("f") if x.dtype == bool else x, -1, keepdims=True)


def row_sum(x: Value) -> Value:
    return _over_rows("add", x)


def row_max(x: Value) -> Value:
    return _over_rows("maximum", x)


def row_min(x: Value) -> Value:
    return _over_rows("minimum", x)


def row_mean(x: Value) -> Value:
    if not isinstance(x, Traced):
        return row_sum(x) / (np.shape(x)[-1] if np.ndim(x) else 1)
    return row_sum(x) / (x.trace.known("width") if x.level == Level.ELEMENT else 1)
