"""A DeepFM with BatchNorm, a scheduler, clipping, gradient accumulation and early stopping."""

from pathlib import Path

import clicks
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

FACTORS = 8
STEPS = 1000
BATCHES_A_STEP = 2
CHECK_EVERY = 25
PATIENCE = 100
BEST = Path("best.pt")


class DeepFM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # A row has a feature's factors, and then its linear weight.
        rows = 0.01 * torch.randn(clicks.FEATURES, FACTORS + 1)
        self.features = nn.Embedding.from_pretrained(rows, freeze=False)
        self.mlp = nn.Sequential(
            nn.Linear(clicks.FIELDS * FACTORS, 32, bias=False),
            nn.BatchNorm1d(32),
            nn.Tanh(),
            nn.Linear(32, 1),
        )

    def forward(self, ids: Tensor) -> Tensor:
        factors, linear = self.features(ids).split(FACTORS, dim=2)
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True) / 2
        logits: Tensor = linear.sum(1) + pairs + self.mlp(factors.flatten(1))
        return logits.squeeze(1)


def validation_loss(model: DeepFM) -> float:
    ids, labels = clicks.VALIDATION
    model.eval()
    with torch.no_grad():
        loss = binary_cross_entropy_with_logits(model(ids), labels).item()
    model.train()
    return loss


def is_improving(model: DeepFM, step: int) -> bool:
    """Keeps the best model so far in a file, which outlives this process."""
    loss = validation_loss(model)
    print(f"step {step}: validation loss {loss:.6f}")
    if step == 0 or loss < torch.load(BEST)["loss"]:
        torch.save({"model": model.state_dict(), "loss": loss, "step": step}, "best.part")
        Path("best.part").replace(BEST)
    return bool(step - torch.load(BEST)["step"] < PATIENCE)


torch.manual_seed(1)
model = DeepFM()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02, eps=1e-6)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for step in range(STEPS):
    if step % CHECK_EVERY == 0 and not is_improving(model, step):
        break
    optimizer.zero_grad()
    for number in range(step * BATCHES_A_STEP, (step + 1) * BATCHES_A_STEP):
        ids, labels = clicks.batch(number)
        loss = binary_cross_entropy_with_logits(model(ids), labels) / BATCHES_A_STEP
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()

model.load_state_dict(torch.load(BEST)["model"])
print(f"best: validation loss {validation_loss(model):.6f}")
