"""`nn.Embedding` and `nn.EmbeddingBag`, on a table."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor, nn

from sateen import _arguments
from sateen._errors import InvalidError
from sateen._job import Init, Job, TableOptions
from sateen._serving._model import Model
from sateen.torch import _tensors
from sateen.torch._lookups._plan import Feature
from sateen.torch._rows import Rows
from sateen.torch._tensors import Ids

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Embedding(Rows, nn.Embedding):  # type: ignore[misc, override]
    """As `nn.Embedding`, but any 64-bit integer is an id.

    The rows are the table `name`, as in `Job.table`. The id `padding_idx` gets no gradient, and
    gives zeros unless it was given a row.
    """

    @_tensors.uncompiled
    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(Feature(0, self._ids(input), tuple(input.shape)), input)


class EmbeddingBag(Rows, nn.EmbeddingBag):  # type: ignore[misc, override]
    """As `nn.EmbeddingBag`, with the differences of `Embedding`. An empty bag gives zeros."""

    def __init__(
        self,
        job: Job | Model,
        name: str,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        optimizer: str = "default",
        init: Init = "normal",
        scale: float = 0.01,
        padding_idx: int | None = None,
        freeze: bool = False,
        sparse: bool = False,
        **options: "Unpack[TableOptions]",
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise _arguments.unexpected('`mode` to be "sum", "mean" or "max"', mode)
        super().__init__(
            job,
            name,
            embedding_dim,
            optimizer=optimizer,
            init=init,
            scale=scale,
            padding_idx=padding_idx,
            freeze=freeze,
            sparse=sparse,
            **options,
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    @_tensors.uncompiled
    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        ids = self._ids(input)
        bounds = self._bounds(input, offsets)
        self._check_weights(input, per_sample_weights)
        if bounds is None:
            return self._look_up(Feature(0, ids, (len(input),), None, per_sample_weights), input)
        used = slice(bounds[-1])
        weights = None if per_sample_weights is None else per_sample_weights[used]
        return self._look_up(Feature(0, ids[used], (len(bounds) - 1,), bounds, weights), input)

    def _bounds(self, input: Tensor, offsets: Tensor | None) -> Ids | None:
        """Where each bag begins, and the last one ends. None if each row of `input` is one."""
        if input.dim() == 2 and offsets is None:
            return None
        if input.dim() != 1 or not isinstance(offsets, Tensor) or offsets.dim() != 1:
            raise InvalidError(
                f"{self._weight.home}: expected ids of shape (bags, n), or of shape (n,) with a "
                f"one-dimensional tensor of offsets; got ids of shape {tuple(input.shape)}"
            )
        if offsets.dtype not in (torch.int32, torch.int64):
            raise InvalidError(
                f"{self._weight.home}: expected int32 or int64 offsets, got {offsets.dtype}"
            )
        bounds = np.append(offsets.cpu().numpy(), len(input)).astype(np.int64)
        if bounds[0] != 0 or (np.diff(bounds) < 0).any():
            raise InvalidError(
                f"{self._weight.home}: expected offsets that begin at 0, never fall, and stay "
                f"within the {len(input)} ids"
            )
        return bounds[:-1] if self.include_last_offset and len(offsets) else bounds

    def _check_weights(self, input: Tensor, weights: Tensor | None) -> None:
        if weights is None:
            return
        if self.mode != "sum":
            raise InvalidError(f'{self._weight.home}: `per_sample_weights` need the mode "sum"')
        if not isinstance(weights, Tensor) or weights.shape != input.shape:
            raise InvalidError(
                f"{self._weight.home}: expected `per_sample_weights` to be a tensor of shape "
                f"{tuple(input.shape)}"
            )
