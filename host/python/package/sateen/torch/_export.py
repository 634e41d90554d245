"""Loads an exported checkpoint into plain PyTorch."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sateen import _arguments
from sateen._errors import InvalidError


def load_export(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    tables: Mapping[str, str] | None = None,
    padding: Mapping[str, int] | None = None,
) -> None:
    """Fills a model that needs no job with the file from `sateen checkpoint export`.

    Each `nn.Embedding` and `nn.EmbeddingBag` gets the table that has its name in `module`, or the
    one that `tables` gives for that name. Whatever its size was, it then takes raw ids, and gives
    zeros for one that has no row. Every other parameter gets the dense tensor of its name.

    `padding` gives a module's padding id, where its own `padding_idx` cannot: PyTorch takes a
    negative one from the end, and refuses a large one.
    """
    export = _read(path)
    lookups = {
        name: (part, (tables or {}).get(name, name))
        for name, part in module.named_modules()
        if isinstance(part, nn.Embedding | nn.EmbeddingBag)
    }
    lookups = {name: it for name, it in lookups.items() if f"{it[1]}.ids" in export}
    replaced = {id(part.weight) for part, _ in lookups.values()}
    dense = {name: it for name, it in module.named_parameters() if id(it) not in replaced}

    # Everything is checked first, so that an error leaves the module as it was.
    for part, table in lookups.values():
        shape = (len(export[f"{table}.ids"]), part.embedding_dim)
        _check(export, f"{table}.weight", shape, path)
    for name, parameter in dense.items():
        if f"{name.removesuffix('weight')}ids" in export:
            raise InvalidError(f"{path}: `{name}` is of a table, so it needs an `nn.Embedding`")
        if parameter.numel():
            _check(export, name, tuple(parameter.shape), path)

    if unknown := {*(tables or {}), *(padding or {})} - lookups.keys():
        raise InvalidError(f"{path} has no table for an embedding called {', '.join(unknown)}")
    own = {f"{name}.raw_ids".lstrip(".") for name in lookups}
    if buffers := (dict(module.named_buffers()).keys() & module.state_dict().keys()) - own:
        warnings.warn(
            f"an export holds no buffers, so load these yourself: {', '.join(sorted(buffers))}",
            stacklevel=2,
        )

    for name, (part, table) in lookups.items():
        raw = getattr(part, "raw_padding_idx", part.padding_idx)
        _install(
            part, export[f"{table}.ids"], export[f"{table}.weight"], (padding or {}).get(name, raw)
        )
    for name, parameter in dense.items():
        if parameter.numel():
            parameter.detach().copy_(export[name])


def _read(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    # Only serving needs this package.
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not isinstance(path, str | os.PathLike):
        raise _arguments.unexpected("`path` to be a path", path)
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InvalidError(f"{path} is no file from `sateen checkpoint export`: {error}") from None


def _check(export: dict[str, Tensor], name: str, shape: tuple[int, ...], path: object) -> None:
    if name not in export:
        raise InvalidError(f"{path} has no `{name}`, but {', '.join(sorted(export))}")
    if tuple(export[name].shape) != shape:
        raise InvalidError(
            f"{path}: expected `{name}` of shape {shape}, got {tuple(export[name].shape)}"
        )


def _install(
    part: nn.Embedding | nn.EmbeddingBag, ids: Tensor, rows: Tensor, padding: int | None
) -> None:
    """After the table's rows come one for unknown ids and one for padding."""
    if not hasattr(part, "raw_ids"):
        part.register_forward_pre_hook(_find_rows, with_kwargs=True)
    vars(part)["raw_padding_idx"] = padding
    weight = torch.cat([rows, rows.new_zeros(2, part.embedding_dim)]).to(part.weight)
    part.weight = nn.Parameter(weight, requires_grad=False)
    part.num_embeddings = len(weight)
    # A search can end one place past the last id.
    part.register_buffer("raw_ids", torch.cat([ids, ids.new_zeros(1)]).to(weight.device))
    if padding is not None:
        part.padding_idx = len(ids) + 1


def _find_rows(
    part: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    ids = (arguments[0] if arguments else named["input"]).long().contiguous()
    unknown = len(part.raw_ids) - 1
    places = torch.searchsorted(part.raw_ids[:unknown], ids)
    places = torch.where(part.raw_ids[places] == ids, places, unknown)
    if part.raw_padding_idx is not None:
        places = torch.where(ids == part.raw_padding_idx, unknown + 1, places)
    if arguments:
        return (places, *arguments[1:]), named
    return arguments, {**named, "input": places}
