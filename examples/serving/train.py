"""Trains until the job is stopped. A user clicks on the items that end in the same digit."""

import torch
from model import Ranker
from torch.nn.functional import binary_cross_entropy_with_logits

import sateen.torch

USERS, ITEMS, BATCH = 1000, 200, 512


def main() -> None:
    job = sateen.connect()
    model = Ranker(job)
    optimizer = sateen.torch.Optimizer(job, model)
    while True:
        users, items = torch.randint(USERS, (BATCH,)), torch.randint(ITEMS, (BATCH,))
        clicks = users % 10 == items % 10
        loss = binary_cross_entropy_with_logits(model(users, items), clicks.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if job.current_step % 100 == 0:
            job.report(loss=loss)


if __name__ == "__main__":
    main()
