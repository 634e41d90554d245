"""Trains a DLRM on a file in Criteo's format, as one of a job's trainers."""

import argparse
from pathlib import Path

import criteo
import torch
from criteo import Batch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import sateen.torch

DIM = 16


class DLRM(nn.Module):
    def __init__(self, job: sateen.Job) -> None:
        super().__init__()
        self.tables = sateen.torch.EmbeddingBagCollection(
            job, dict.fromkeys(criteo.NAMES, DIM), padding_idx=criteo.MISSING
        )
        self.bottom = nn.Sequential(nn.Linear(criteo.NUMBERS, 64), nn.ReLU(), nn.Linear(64, DIM))
        pairs = (criteo.TABLES + 1) ** 2
        self.top = nn.Sequential(nn.Linear(DIM + pairs, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, batch: Batch) -> Tensor:
        # The ids stay on the CPU, where the rows arrive. Only the distinct rows go to a device.
        rows = self.tables(batch.ids).values()
        bottom = self.bottom(batch.numbers.to(rows.device))
        vectors = torch.cat([bottom, rows], dim=1).view(len(rows), -1, DIM)
        pairs = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        logits: Tensor = self.top(torch.cat([bottom, pairs], dim=1))
        return logits[:, 0]


def as_it_is(batch: Batch) -> Batch:
    return batch


@torch.no_grad()
def auc(model: DLRM, clicks: criteo.Clicks) -> float:
    loader = DataLoader(clicks, 4096, collate_fn=as_it_is)  # type: ignore[arg-type]
    parts = [(model(batch).cpu(), batch.labels) for batch in loader]
    scores, labels = (torch.cat(it) for it in zip(*parts, strict=True))
    ordered = labels[scores.argsort()].double()
    return float((ordered * (1 - ordered).cumsum(0)).sum() / ordered.sum() / (1 - ordered).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=256)
    given = parser.parse_args()

    job = sateen.connect()
    training, testing = criteo.split(given.data, held_out=0.05)
    model = DLRM(job).to(given.device)
    optimizer = sateen.torch.Optimizer(job, model)
    loader = sateen.torch.PieceLoader(
        job, training, given.batch, epochs=given.epochs, num_workers=1, collate_fn=as_it_is
    )
    for batch in model.tables.lookahead(loader, lambda batch: batch.ids):
        logits = model(batch)
        labels = batch.labels.to(logits.device)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if job.current_step % 50 == 0:
            job.report(loss=loss)
    if job.instance == 0 and not job.is_leaving:
        job.report(auc=auc(model.eval(), testing))


if __name__ == "__main__":
    main()
