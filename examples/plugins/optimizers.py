"""Seven optimizers from the literature. Name one as in `optimizers.py:radam`.

Their slots have the names of the bundled plugins', so a swap between the two keeps them.
"""

import sateen
from sateen import ops
from sateen.ops import Value as V

New = tuple[V, ...]


@sateen.optimizer(slots=["exp_avg", "exp_avg_sq"])
def adam(
    w: V, g: V, m: V, v: V, updates: V, sparse: V,
    lr: V = 1e-3, betas: V = (0.9, 0.999), eps: V = 1e-8,
) -> New:  # fmt: skip
    """As `torch.optim.Adam` on a dense tensor, and as `SparseAdam` on a table."""
    m += (1 - betas[0]) * (g - m)
    v += (1 - betas[1]) * (g * g - v)
    root = ops.sqrt(1 - betas[1] ** updates)
    rate = lr * root / (1 - betas[0] ** updates)
    return w - rate * m / (ops.sqrt(v) + ops.where(sparse, eps, eps * root)), m, v


@sateen.optimizer(slots={"sum": "initial"})
def adagrad(w: V, g: V, total: V, lr: V = 1e-2, initial: V = 0.0, eps: V = 1e-10) -> New:
    total += g * g
    return w - lr * g / (ops.sqrt(total) + eps), total


@sateen.optimizer(row_slots=["sum"])
def rowwise_adagrad(w: V, g: V, total: V, lr: V = 1e-2, eps: V = 1e-10) -> New:
    total += ops.row_mean(g * g)
    return w - lr / (ops.sqrt(total) + eps) * g, total


@sateen.optimizer(slots=["sign_momentum"])
def lion(w: V, g: V, m: V, lr: V = 1e-4, betas: V = (0.9, 0.99), weight_decay: V = 0.0) -> New:
    """Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023."""
    direction = ops.sign(m + (1 - betas[0]) * (g - m))
    return w - lr * (direction + weight_decay * w), m + (1 - betas[1]) * (g - m)


@sateen.optimizer(slots=["z", "n"])
def ftrl(w: V, g: V, z: V, n: V, lr: V = 0.1, beta: V = 1.0, l1: V = 0.0, l2: V = 0.0) -> New:
    """McMahan et al., 2013, with z times the rate. A fresh z is the one that gives the weight."""
    least, more = beta + lr * l2, n + g * g
    z = ops.where(n == 0, -(w * least + lr * l1 * ops.sign(w)), z)
    z += lr * g - (ops.sqrt(more) - ops.sqrt(n)) * w
    shrunk = ops.where(abs(z) > lr * l1, lr * l1 * ops.sign(z) - z, 0)
    return ops.where(more == 0, w, shrunk / (least + ops.sqrt(more))), z, more


@sateen.optimizer(slots=["adan_mean", "adan_change", "adan_square", "last_gradient"])
def adan(
    w: V, g: V, m: V, v: V, n: V, last: V, updates: V,
    lr: V = 1e-3, betas: V = (0.98, 0.92, 0.99), eps: V = 1e-8, weight_decay: V = 0.0,
) -> New:  # fmt: skip
    """Xie et al., "Adan: Adaptive Nesterov Momentum Algorithm", 2022."""
    (b1, b2, b3), change = betas, ops.where(n == 0, 0, g - last)
    m, v = m + (1 - b1) * (g - m), v + (1 - b2) * (change - v)
    n += (1 - b3) * ((g + b2 * change) ** 2 - n)
    direction = m / (1 - b1**updates) + b2 / (1 - b2**updates) * v
    w -= lr * direction / (ops.sqrt(n / (1 - b3**updates)) + eps)
    return w / (1 + lr * weight_decay), m, v, n, g


@sateen.optimizer(slots=["exp_avg", "exp_avg_sq"])
def radam(
    w: V, g: V, m: V, v: V, updates: V, lr: V = 1e-3, betas: V = (0.9, 0.999), eps: V = 1e-8
) -> New:
    """Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020."""
    m, v = m + (1 - betas[0]) * (g - m), v + (1 - betas[1]) * (g * g - v)
    most, left = 2 / (1 - betas[1]) - 1, betas[1] ** updates
    rho = most - 2 * updates * left / (1 - left)
    trust = ops.sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho) * (1 - left))
    scale = ops.where(rho > 5, trust / (ops.sqrt(v) + eps), 1)
    return w - lr / (1 - betas[0] ** updates) * m * scale, m, v
