"""Tensors of any device and type, as the arrays that the client reads."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
import torch._compile
from numpy.typing import NDArray
from torch import Tensor

from sateen import _arguments
from sateen._arguments import Floats
from sateen._errors import InvalidError

Ids: TypeAlias = NDArray[np.int64]
"""Signed, as PyTorch and an export have them."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def floats(tensor: Tensor, *, copy: bool = False) -> Floats:
    """Without `copy`, it shares the tensor's memory where it can."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    # Moving a tensor keeps its strides, so the last step may be needed too.
    return tensor.to("cpu", torch.float32, copy=copy).contiguous().numpy()


def ids(tensor: object, owner: object, dim: int = 0, *, copy: bool = True) -> Ids:
    """They are flat, and later writes do not reach a `copy`. `dim` is as in `check_count`."""
    if not copy and type(tensor) is Tensor and tensor.dtype is torch.int64 and tensor.is_cpu:
        array: Ids = tensor.numpy()
        if array.flags.c_contiguous and array.flags.aligned:
            return array.reshape(-1)
    if not isinstance(tensor, Tensor):
        raise InvalidError(f"{owner}: expected a tensor of ids, got {type(tensor).__name__}")
    if tensor.is_floating_point() or tensor.is_complex():
        raise InvalidError(f"{owner}: expected ids of an integer type, got {tensor.dtype}")
    _arguments.check_count(tensor.numel(), dim, owner)
    return _arguments.ids(np.array(tensor.cpu().numpy(), order="C").ravel(), owner).view(np.int64)


def callers(*modules: str) -> list[str]:
    """The names of the functions of these modules that this thread is in."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [it.f_code.co_name for it in frames if it.f_globals.get("__name__") in modules]


def steps_under_way() -> int:
    """The optimizers' steps that this thread is in. No hook tells of one that has raised."""
    return sum("wrapper" in it for it in callers("torch.optim.optimizer"))


def uncompiled(function: _Function) -> _Function:
    """`torch.compile` calls the function as it is, between two graphs."""
    # Unlike `torch.compiler.disable`, this does not import the compiler before the first call.
    return cast(_Function, torch._compile._disable_dynamo(function))
