"""The bundled optimizers, beside torch.optim or the formula of their paper."""

import json

import numpy as np
import pytest
import torch
from harness import NAME, command
from torch import optim

STEPS, SHAPE = 100, (6, 7)


def pytorch(kind, sparse=False):
    def run(weights, gradients, params, scheduler=None):
        weights = torch.tensor(weights, dtype=torch.float32, requires_grad=True)
        optimizer = kind([weights], **params)
        scheduler = scheduler and scheduler(optimizer)
        for gradient in torch.tensor(gradients, dtype=torch.float32):
            weights.grad = gradient.to_sparse(1) if sparse else gradient
            optimizer.step()
            scheduler and scheduler.step()
        return weights.detach().numpy()

    return run


def lion(weights, gradients, params):
    (beta1, beta2), momentum = params.get("betas", (0.9, 0.99)), 0
    for gradient in gradients:
        step = np.sign(beta1 * momentum + (1 - beta1) * gradient)
        weights = weights - params.get("lr", 1e-4) * (
            step + params.get("weight_decay", 0) * weights
        )
        momentum = beta2 * momentum + (1 - beta2) * gradient
    return weights


def ftrl(weights, gradients, params):
    alpha, beta, l1, l2 = ({"lr": 0.1, "beta": 1, "l1": 0, "l2": 0} | params).values()
    z = n = np.zeros(SHAPE)
    for gradient in gradients:
        sigma = (np.sqrt(n + gradient**2) - np.sqrt(n)) / alpha
        z, n = z + gradient - sigma * weights, n + gradient**2
        weights = -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2) * (abs(z) > l1)
    return weights


def rowwise(weights, gradients, params):
    total = params.get("initial_accumulator_value", 0)
    for gradient in gradients:
        total = total + (gradient**2).mean(1, keepdims=True)
        weights = weights - params.get("lr", 0.01) * gradient / (np.sqrt(total) + 1e-10)
    return weights


DECAY = {"weight_decay": 0.1}
CASES = [
    ("sgd", pytorch(optim.SGD), None, [{"lr": 0.01, "momentum": 0.9, "nesterov": True} | DECAY]),
    ("adagrad", pytorch(optim.Adagrad), None, [{"lr": 0.1, "lr_decay": 0.1, "eps": 0.1} | DECAY]),
    ("rowwise-adagrad", pytorch(optim.Adagrad), rowwise, [{"initial_accumulator_value": 2}]),
    ("adam", pytorch(optim.Adam), pytorch(optim.SparseAdam, True), [{"lr": 0.01, "eps": 0.1}]),
    ("adamw", pytorch(optim.AdamW), None, [{"lr": 0.01, "eps": 0.1, "amsgrad": True} | DECAY]),
    (
        "rmsprop",
        pytorch(optim.RMSprop),
        None,
        [{"centered": True}, {"momentum": 0.5} | DECAY, {"centered": True, "momentum": 0.5}],
    ),
    ("ftrl", ftrl, None, [{"lr": 0.5, "beta": 0.3, "l1": 3, "l2": 2}]),
    ("lion", lion, None, [{"lr": 0.01, "betas": [0.8, 0.9]} | DECAY]),
]


def entry(name, plugin, params):
    values = ", ".join(f"{key} = {json.dumps(value)}" for key, value in params.items())
    return f'optimizers.{name} = {{ plugin = "{plugin}", params = {{ {values} }} }}'


def problem():
    draw = np.random.default_rng(1).standard_normal
    return draw(SHAPE, np.float32).astype(float), draw((STEPS, *SHAPE), np.float32).astype(float)


def trained(job, optimizer, weights, gradients, before_step=lambda step: None):
    """A dense tensor and a table."""
    dense = job.dense(f"{optimizer} dense", weights, optimizer)
    table, ids = job.table(f"{optimizer} table", SHAPE[1], optimizer), range(SHAPE[0])
    table.warm_start(ids, weights)
    for step, gradient in enumerate(gradients):
        before_step(step)
        dense.push(gradient)
        table.push(ids, gradient)
        job.step()
    return dense.pull(), table.pull(ids)


def assert_matches(values, expected):
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("plugin", "for_dense", "for_table", "variants"), CASES)
def test_an_optimizer_matches_its_reference(join, plugin, for_dense, for_table, variants):
    variants = {f"v{number}": params for number, params in enumerate([{}, *variants])}
    job = join(*(entry(name, plugin, params) for name, params in variants.items()))
    weights, gradients = problem()
    if plugin == "ftrl":
        weights *= 0
    for name, params in variants.items():
        dense, table = trained(job, name, weights, gradients)
        assert_matches(dense, for_dense(weights, gradients, params))
        assert_matches(table, (for_table or for_dense)(weights, gradients, params))


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("step", lambda it: optim.lr_scheduler.StepLR(it, STEPS // 3, 0.5)),
        ("cosine", lambda it: optim.lr_scheduler.CosineAnnealingLR(it, STEPS, 0.05)),
    ],
)
def test_schedules_and_clipping_match_pytorch(join, schedule, scheduler):
    steps = STEPS // 3 if schedule == "step" else STEPS
    params = {"schedule": schedule, "decay_steps": steps, "decay_factor": 0.5, "clip_value": 1}
    weights, gradients = problem()
    dense, _ = trained(join(entry("o", "adam", {"lr": 0.1} | params)), "o", weights, gradients)
    expected = pytorch(optim.Adam)(weights, gradients.clip(-1, 1), {"lr": 0.1}, scheduler)
    assert_matches(dense, expected)


def test_two_swaps_match_torch_optim_doing_the_same(join):
    def swap(step):
        if rate := {10: 0.01, 20: 0.003}.get(step):
            command("swap", NAME, "o", "adam", "--param", f"lr={rate}")

    def slow_down(optimizer):
        return optim.lr_scheduler.MultiStepLR(optimizer, [10], 0.3)

    weights, gradients = problem()
    job = join(entry("o", "sgd", {"lr": 0.1}), servers=3)
    dense, table = trained(job, "o", weights, gradients, swap)
    weights = pytorch(optim.SGD)(weights, gradients[:10], {"lr": 0.1})
    for values, adam in (dense, pytorch(optim.Adam)), (table, pytorch(optim.SparseAdam, True)):
        assert_matches(values, adam(weights, gradients[10:], {"lr": 0.01}, slow_down))
