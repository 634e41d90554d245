"""Checks what a caller gives, and brings it into the form that the native module reads."""

import math
import operator
import os
import reprlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sateen._errors import InvalidError
from sateen._native import MAX_IDS, MAX_VALUES

Ids: TypeAlias = NDArray[np.uint64]
Floats: TypeAlias = NDArray[np.float32]


def unexpected(expected: str, value: object) -> InvalidError:
    return InvalidError(f"expected {expected}, got {reprlib.repr(value)}")


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise unexpected(f"`{name}` to be a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise unexpected(f"`{name}` to be valid Unicode", value) from None
    return value


def path(value: object, name: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise unexpected(f"`{name}` to be a path", value)
    return text(os.fspath(value), name)


def whole(value: Any, name: str, least: int = 0, most: int = 2**64 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise unexpected(f"`{name}` to be an integer", value) from None
    if not least <= number <= most:
        raise unexpected(f"`{name}` to be from {least} to {most}", value)
    return number


def real(value: Any, name: str) -> float:
    """Also takes an array or a tensor of one value."""
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise unexpected(f"`{name}` to be a number", value)


def seconds(timeout: float | None) -> float | None:
    if timeout is not None and not (timeout := real(timeout, "timeout")) >= 0:
        raise unexpected("`timeout` to be 0 seconds or more, or None", timeout)
    return timeout


def one_id(value: Any, name: str) -> int:
    """An id's 64 bits, so that -1 and 2**64 - 1 are the same."""
    return whole(value, name, least=-(2**63)) % 2**64


def signed_id(value: Any, name: str) -> int:
    """The same 64 bits, as PyTorch reads them."""
    return (one_id(value, name) + 2**63) % 2**64 - 2**63


def check_count(count: int, dim: int, owner: object) -> None:
    """Refuses a call with so many ids, each of which takes `dim` values at once."""
    if count > MAX_IDS:
        raise InvalidError(f"{owner}: one call can take at most {MAX_IDS} ids")
    if count * dim > MAX_VALUES:
        raise InvalidError(
            f"{owner}: one call can take at most {MAX_VALUES} values, not {count * dim}"
        )


def check_ids(values: Any, dim: int, owner: object) -> None:
    """As `check_count`. A list, a range or a view can be far smaller than its array would be."""
    try:
        count = len(values)
    except OverflowError:
        count = MAX_IDS + 1
    except TypeError:
        return
    check_count(count, dim, owner)


def check_shape(shape: Sequence[int], owner: object) -> None:
    """Refuses a dense tensor of too many values."""
    if math.prod(shape) > MAX_VALUES:
        raise InvalidError(f"{owner}: needs 1 to {MAX_VALUES} values, not {math.prod(shape)}")


def ids(values: ArrayLike, owner: object, dim: int = 0) -> Ids:
    """It copies only what is not 64-bit integers in a row, and nothing that `check_ids` refuses."""
    check_ids(values, dim, owner)
    array = _array(values, owner, "ids")
    if array.ndim != 1:
        raise InvalidError(f"{owner}: expected ids of shape (n,), got {_describe(values, array)}")
    check_count(len(array), dim, owner)
    if array.dtype.kind in "iu":
        wide = np.int64 if array.dtype.kind == "i" else np.uint64
        return _packed(array, wide).view(np.uint64)
    # NumPy has no integer type for an empty list, or for both -1 and 2**63.
    items = values if isinstance(values, list | tuple) else array
    if array.dtype.kind in "fO" and all(isinstance(item, int | np.integer) for item in items):
        try:
            return np.array([one_id(item, "ids") for item in items], np.uint64)
        except InvalidError as error:
            raise InvalidError(f"{owner}: {error}") from None
    raise InvalidError(f"{owner}: expected ids of an integer type, got {array.dtype}")


def floats(values: ArrayLike, shape: tuple[int, ...] | None, owner: object, what: str) -> Floats:
    """It copies only what is not float32 in row-major order."""
    array = _array(values, owner, what)
    if array.dtype.kind not in "fiu":
        raise InvalidError(f"{owner}: expected {what} of real numbers, got {array.dtype}")
    if shape is None:
        check_shape(array.shape, owner)
    elif array.shape != shape and not array.shape == shape[:1] == (0,):
        raise InvalidError(
            f"{owner}: expected {what} of shape {shape}, got {_describe(values, array)}"
        )
    return _packed(array, np.float32)


def output(out: Floats | None, shape: tuple[int, ...], owner: object) -> Floats:
    if out is None:
        return np.empty(shape, np.float32)
    if type(out) is np.ndarray and out.dtype == np.float32 and out.shape == shape:
        if out.flags.carray:
            return out
    raise InvalidError(
        f"{owner}: expected `out` to be a writable, contiguous float32 array of shape {shape}"
    )


def _array(values: ArrayLike, owner: object, what: str) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(f"{owner}: expected {what} as an array; {error}") from None


def _packed(array: NDArray[Any], dtype: type[np.generic]) -> NDArray[Any]:
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    # A value too large for float32 becomes infinity, which is refused with its place.
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def _describe(values: object, array: NDArray[Any]) -> str:
    return f"shape {array.shape}" if array.ndim else reprlib.repr(values)
