"""One trainer, which takes its share of every epoch."""

import itertools
import os
from typing import Any

import ratings
import torch
from model import DeepFM
from torch.nn.functional import binary_cross_entropy_with_logits

import sateen
import sateen.torch

EPOCHS = 3
BATCH = 256
DTYPE: Any = os.environ.get("DTYPE", "float32")


def on_servers(job: sateen.Job) -> tuple[DeepFM, sateen.torch.Optimizer]:
    def embedding(name: str, dim: int) -> sateen.torch.Embedding:
        # Rows start as zeros, so `serve.py` needs no more than the stored ones.
        optimizer = "rows" if dim == 1 else "factors"
        return sateen.torch.Embedding(
            job, name, dim, optimizer=optimizer, init="zeros", dtype=DTYPE
        )

    torch.manual_seed(7)
    model = DeepFM(embedding)
    return model, sateen.torch.Optimizer(job, model)


def main() -> None:
    train, _ = ratings.load()
    job = sateen.connect()
    model, optimizer = on_servers(job)

    shuffle = torch.Generator().manual_seed(7)
    epochs = (torch.randperm(len(train), generator=shuffle) for _ in range(EPOCHS))
    shares = job.keep_instances()
    if job.instance >= shares:
        return
    batches = (it for order in epochs for it in order[job.instance :: shares].split(BATCH))
    # A trainer that was restarted or resumed goes on where it was.
    for batch in itertools.islice(batches, job.current_step - job.first_step, None):
        users, films, labels = train[batch]
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(model(users, films), labels)
        loss.backward()
        optimizer.step()
        if job.instance == 0 and job.current_step % 20 == 0:
            job.report(loss=loss)


if __name__ == "__main__":
    main()
