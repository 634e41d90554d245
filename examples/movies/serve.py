"""Predicts from an export, with PyTorch and safetensors alone: python serve.py FILE"""

import sys
from pathlib import Path

import ratings
import torch
from model import DeepFM
from safetensors.torch import load_file
from torch import Tensor, nn


class Lookup(nn.Module):
    """An exported table, whose ids ascend. An id without a row gives zeros."""

    def __init__(self, ids: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.ids, self.weight = nn.Buffer(ids), nn.Buffer(weight.float())

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, ids).clamp(max=len(self.ids) - 1)
        return self.weight[places] * (self.ids[places] == ids).unsqueeze(-1)


def main(file: str) -> None:
    export = load_file(file)
    # An export with `--dtype int8` has a scale for each row.
    for table in [it.removesuffix(".scale") for it in export if it.endswith(".scale")]:
        export[f"{table}.weight"] = (
            export[f"{table}.weight"] * export.pop(f"{table}.scale")[:, None]
        )
    model = DeepFM(lambda name, _: Lookup(export[f"{name}.ids"], export[f"{name}.weight"]))
    model.load_state_dict(export)

    users, films, labels = ratings.load()[1].tensors
    with torch.no_grad():
        scores = model(users, films)
    print(f"auc: {ratings.auc(scores, labels):.4f}")
    live = torch.tensor([float(it) for it in Path("predictions.txt").read_text().split()])
    print(f"largest difference from the evaluator: {(scores.sigmoid() - live).abs().max():.1e}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(sys.argv[1])
