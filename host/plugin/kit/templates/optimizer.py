"""An optimizer. `sateen.ops` has its functions, such as `sqrt`, `where` and `row_mean`."""

import sateen
from sateen.ops import Value


@sateen.optimizer(slots=["velocity"])
def momentum(
    weight: Value, gradient: Value, velocity: Value, *, lr: float = 0.01, beta: float = 0.9
) -> tuple[Value, Value]:
    """Stochastic gradient descent with momentum.

    lr: Learning rate
    beta: Share of the last update to keep
    """
    velocity = beta * velocity + gradient
    return weight - lr * velocity, velocity


if __name__ == "__main__":
    # On arrays it needs no job, and a debugger can step through it.
    print(momentum([1.0, 2.0], [2.0, -2.0], lr=0.5))
