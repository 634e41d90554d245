"""A reader, which reports the test AUC while training goes on, and once more at its end."""

from pathlib import Path

import ratings
import torch
from train import on_servers

import sateen

EVERY = 100


def main() -> None:
    users, films, labels = ratings.load()[1].tensors
    job = sateen.connect()
    model, _ = on_servers(job)
    model.eval()

    is_over = False
    while not is_over:
        wanted = job.current_step + EVERY
        is_over = job.wait_for_step(wanted) < wanted
        with torch.no_grad():
            scores = model(users, films)
        job.report(auc=ratings.auc(scores, labels))
    Path("predictions.txt").write_text("".join(f"{it}\n" for it in scores.sigmoid().tolist()))


if __name__ == "__main__":
    main()
