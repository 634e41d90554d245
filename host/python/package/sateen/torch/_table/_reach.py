"""Which of a table's rows each of PyTorch's operations needs."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor


class Reach(Enum):
    NOTHING = auto()
    """It makes a tensor of the same shape, and reads no values."""
    EACH_ROW = auto()
    """Each row of the result depends only on that row of the operands."""
    RANDOM = auto()
    """As `EACH_ROW`, but equal rows do not give equal results."""
    SUM = auto()
    """A reduction over rows, in which a row of zeros does not count."""
    EXTREME = auto()
    """A reduction over rows, in which equal rows count once."""
    STORED = auto()
    """It needs every stored row, in any order."""
    NUMBERED = auto()
    """It knows a row by its place, so the stored ids must be 0, 1, 2 and on."""


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


METADATA = _names("""
    size dim ndimension numel nelement len element_size stride storage_offset is_contiguous
    is_floating_point is_complex is_inference is_conj is_neg is_pinned is_shared is_signed _is_view
    get_device data_ptr storage untyped_storage _typed_storage share_memory hash dir backward
    requires_grad retain_grad register_post_accumulate_grad_hook has_names result_type
    new new_empty new_zeros new_ones new_full new_tensor _has_compatible_shallow_copy_type
""")
"""These read no values, so they run on the empty tensor that stands for the table."""

COPIES = _names("""
    clone detach contiguous to_dense coalesce to type type_as cpu cuda float double half bfloat16
""")
"""The result has the same values."""

_LIKE = _names("empty_like zeros_like ones_like full_like")
_RANDOM = _names("rand_like randn_like randint_like normal uniform bernoulli dropout")
_ALSO_POINTWISE = _names("""
    absolute multiply divide subtract negative true_divide floor_divide clip isclose isfinite
    masked_fill where copy fill zero bool int long rsub rdiv rtruediv rpow and or xor invert
    _amp_foreach_non_finite_check_and_unscale
""")
"""PyTorch has no tag for these, at least in some versions."""

_REDUCTIONS = {
    **dict.fromkeys(_names("sum nansum count_nonzero"), (Reach.SUM, 1)),
    **dict.fromkeys(_names("norm linalg_norm linalg_vector_norm"), (Reach.SUM, 2)),
    **dict.fromkeys(_names("max min amax amin aminmax any all"), (Reach.EXTREME, 1)),
    **dict.fromkeys(_names("mean nanmean std var median"), (Reach.STORED, 1)),
}
"""With the place of the argument `dim`."""


@cache
def plain(name: str) -> tuple[str, bool]:
    """An operation's name without its variants' affixes, and whether it works in place."""
    if name.startswith("__"):
        name = name.strip("_")
        return (
            (name[1:], True) if name in ("iand", "ior", "ixor", "ipow", "idiv") else (name, False)
        )
    return name.removeprefix("_foreach_").removesuffix("_"), name.endswith("_")


def reach(name: str, arguments: Sequence[Any], named: Mapping[str, Any], rank: int) -> Reach:
    """`name` is from `plain`, and `rank` counts the dimensions of the table's tensor."""
    if name in _LIKE:
        return Reach.NOTHING
    if name in _RANDOM:
        return Reach.RANDOM
    if name in _REDUCTIONS:
        return _of_reduction(name, arguments, named, rank)
    if name in ("equal", "allclose"):
        return Reach.EXTREME
    is_flat = name in ("view", "reshape") and list(arguments[1:]) in ([-1], [(-1,)], [[-1]])
    if is_flat or name in ("flatten", "ravel", "histc", "masked_select"):
        return Reach.STORED
    if name == "where" and len(arguments) + len(named) == 1:
        return Reach.NUMBERED
    return Reach.EACH_ROW if _is_pointwise(name) else Reach.NUMBERED


def _of_reduction(
    name: str, arguments: Sequence[Any], named: Mapping[str, Any], rank: int
) -> Reach:
    over_rows, place = _REDUCTIONS[name]
    dim = arguments[place] if len(arguments) > place else named.get("dim", named.get("axis"))
    if isinstance(dim, Tensor):
        return Reach.EACH_ROW
    dims = [dim] if type(dim) is int else dim if isinstance(dim, Sequence) else []
    if dims and all(it % rank for it in dims):
        return Reach.EACH_ROW
    gives_places = bool(dims) and name in ("max", "min", "median")
    return Reach.NUMBERED if gives_places else over_rows


@cache
def _is_pointwise(name: str) -> bool:
    if name in COPIES or name in _ALSO_POINTWISE:
        return True
    operator: Any = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else []
    return any(torch.Tag.pointwise in getattr(operator, it).tags for it in overloads)
