"""Loads an exported checkpoint into plain PyTorch."""

import os
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sateen import _arguments
from sateen._errors import InvalidError
from sateen.torch._serving import _exported
from sateen.torch._serving._initial import Initial
from sateen.torch._sessions import _modules
from sateen.torch._sessions._modules import Place
from sateen.torch._table._weight import Weight

_Path = str | os.PathLike[str]


def load_export(
    module: nn.Module,
    path: _Path,
    *,
    tables: Mapping[str, str] | None = None,
    padding: Mapping[str, int] | None = None,
) -> None:
    """Fills a model that needs no job with the file from `sateen checkpoint export`.

    Each `nn.Embedding` and `nn.EmbeddingBag` gets the table that has its name in `module`, or the
    one that `tables` gives for that name. Whatever its size was, it then takes raw ids, and gives
    the job's initial values for one that has no row. Every other parameter and buffer gets the
    tensor of its name. What is on the meta device comes to the CPU.

    `padding` gives a module's padding id, where its own `padding_idx` cannot: PyTorch takes a
    negative one from the end, and refuses a large one.
    """
    export, about = _read(path)
    tables, padding = tables or {}, padding or {}
    lookups = {
        name: (part, table)
        for name, part in _modules.parts(module)
        if isinstance(part, nn.Embedding | nn.EmbeddingBag)
        and type(part.weight) is not Weight
        and f"{(table := tables.get(name, name))}.ids" in export
    }
    dense = _dense(module, [part for part, _ in lookups.values()])

    # Everything is checked first, so that an error leaves the module as it was.
    initials = {}
    for part, table in lookups.values():
        widen(export, f"{table}.")
        _check(export, f"{table}.weight", (len(export[f"{table}.ids"]), part.embedding_dim), path)
        if description := about.get(f"{table}.initial"):
            initials[table] = Initial(description, part.embedding_dim)
    lacking = [
        name for name, (_, places) in dense.items() if places[0].is_buffer and name not in export
    ]
    for name, (tensor, _) in dense.items():
        if f"{name.removesuffix('weight')}ids" in export and name.endswith("weight"):
            raise InvalidError(f"{path}: `{name}` is of a table, so it needs an `nn.Embedding`")
        if name not in lacking:
            _check(export, name, tuple(tensor.shape), path)
    if unknown := {*tables, *padding} - lookups.keys():
        raise InvalidError(f"{path} has no table for an embedding called {', '.join(unknown)}")
    if lacking:
        names = ", ".join(sorted(lacking))
        warnings.warn(f"{path} lacks these buffers, so load them yourself: {names}", stacklevel=2)

    for name, (part, table) in lookups.items():
        raw = padding.get(name, getattr(part, "raw_padding_idx", part.padding_idx))
        raw = None if raw is None else _arguments.signed_id(raw, "padding")
        _exported.install(
            part, export[f"{table}.ids"], export[f"{table}.weight"], raw, initials.get(table)
        )
    for name, (tensor, places) in dense.items():
        if name not in lacking:
            fill(tensor, places, export[name])


def widen(state: dict[str, Tensor], prefix: str) -> None:
    """Turns a table's int8 rows and their scales into plain rows."""
    rows = state.get(f"{prefix}weight")
    if isinstance(rows, Tensor) and rows.dtype == torch.int8 and f"{prefix}ids" in state:
        if (scales := state.pop(f"{prefix}scale", None)) is None or scales.shape != rows.shape[:1]:
            raise InvalidError(f"the int8 rows of `{prefix}weight` need a `{prefix}scale` for each")
        state[f"{prefix}weight"] = rows.float().mul_(scales.unsqueeze(1))


def _dense(module: nn.Module, lookups: list[nn.Module]) -> dict[str, tuple[Tensor, list[Place]]]:
    """The tensors that are no table, under their first names, with every place that has them."""
    skipped = {id(getattr(part, it, None)) for part in lookups for it in ("weight", "raw_ids")}
    found: dict[int, tuple[str, Tensor, list[Place]]] = {}
    for name, place in _modules.places(module):
        tensor = place.holder[place.key]
        if tensor is not None and id(tensor) not in skipped and tensor.numel():
            found.setdefault(id(tensor), (name, tensor, []))[2].append(place)
    return {name: (tensor, places) for name, tensor, places in found.values()}


def fill(tensor: Tensor, places: list[Place], values: Tensor) -> None:
    if not tensor.is_meta:
        tensor.detach().copy_(values)
        return
    values = values.to(tensor.dtype)
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    for place in places:
        place.holder[place.key] = values


def _read(path: _Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    # Only serving needs this package.
    from safetensors import SafetensorError, safe_open

    if not isinstance(path, str | os.PathLike):
        raise _arguments.unexpected("`path` to be a path", path)
    try:
        with torch.device("cpu"), safe_open(os.fspath(path), "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InvalidError(f"{path} is no file from `sateen checkpoint export`: {error}") from None


def _check(export: dict[str, Tensor], name: str, shape: tuple[int, ...], path: object) -> None:
    if name not in export:
        raise InvalidError(f"{path} has no `{name}`, but {', '.join(sorted(export))}")
    if tuple(export[name].shape) != shape:
        raise InvalidError(
            f"{path}: expected `{name}` of shape {shape}, got {tuple(export[name].shape)}"
        )
