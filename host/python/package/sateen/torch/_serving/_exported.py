"""What `load_export` turns `nn.Embedding` and `nn.EmbeddingBag` into."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sateen.torch._serving._initial import Initial


class _Exported(nn.Module):
    """After the table's rows, `weight` has one of zeros."""

    weight: Tensor
    raw_ids: Tensor
    """Those of the rows, in ascending order, and one more at which a search can end."""
    raw_padding_idx: int | None
    initial: Initial | None

    def _look_up(self, ids: Tensor) -> Tensor:
        count = self.raw_ids.shape[0] - 1
        places = torch.searchsorted(self.raw_ids[:count], ids)
        is_stored = (self.raw_ids[places] == ids) & (places < count)
        rows = functional.embedding(torch.where(is_stored, places, count), self.weight)
        if self.initial is None:
            return rows
        is_new = ~is_stored
        if self.raw_padding_idx is not None:
            is_new = is_new & (ids != self.raw_padding_idx)
        if torch.compiler.is_compiling() or torch._C._is_tracing() or type(ids) is not Tensor:
            return torch.where(is_new.unsqueeze(1), self.initial.traced(ids).to(rows.dtype), rows)
        return rows.index_put((is_new,), self.initial.of(ids[is_new]).to(rows))


class ExportedEmbedding(_Exported, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        rows = self._look_up(input.long().reshape(-1).contiguous())
        return rows.view(*input.shape, self.embedding_dim)


class ExportedEmbeddingBag(_Exported, nn.EmbeddingBag):
    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        ids = input.long().reshape(-1).contiguous()
        # The first row stands for padding, which a bag leaves out.
        rows = functional.pad(self._look_up(ids), (0, 0, 1, 0))
        places = torch.arange(1, ids.shape[0] + 1, device=ids.device)
        if self.raw_padding_idx is not None:
            places = torch.where(ids == self.raw_padding_idx, 0, places)
        return functional.embedding_bag(
            places.view(input.shape),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if self.raw_padding_idx is None else 0,
        )


def install(
    part: nn.Embedding | nn.EmbeddingBag,
    ids: Tensor,
    rows: Tensor,
    padding: int | None,
    initial: Initial | None,
) -> None:
    """The module stays the same object, since its parents and the program refer to it."""
    exported = ExportedEmbedding if isinstance(part, nn.Embedding) else ExportedEmbeddingBag
    if type(part) in (nn.Embedding, nn.EmbeddingBag):
        part.__class__ = exported
    elif not isinstance(part, exported):
        part.__class__ = type(type(part).__name__, (type(part), exported), {})
    vars(part).update(raw_padding_idx=padding, initial=initial)
    device = "cpu" if part.weight.is_meta else part.weight.device
    weight = functional.pad(rows, (0, 0, 0, 1)).to(device, part.weight.dtype)
    part.weight = nn.Parameter(weight, requires_grad=False)
    part.num_embeddings, part.padding_idx = len(weight), None
    part.register_buffer("raw_ids", functional.pad(ids, (0, 1)).to(device))
