"""The rate and other values that rows and weights get from optimizers, schedulers and swaps."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import twins
from harness import ASYNC, NAME, command, refused, run
from torch import nn, optim, tensor
from torch.optim import lr_scheduler
from twins import IDS, Side, compare

import sateen.torch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def job(join):
    return join(twins.settings())


def moved(job, embedding, optimizer=None):
    """How far a step with a gradient of 1 moves a row."""
    embedding.zero_grad()
    (before := embedding(tensor([1]))).backward()
    if optimizer:
        optimizer.step()
    job.step()
    return pytest.approx((before - embedding(tensor([1]))).item(), abs=1e-6)


def warm_up_and_decay(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 3),
        lr_scheduler.ExponentialLR(optimizer, 0.7),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize("mode", ["", ASYNC])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda it: lr_scheduler.StepLR(it, 2, 0.5),
        lambda it: lr_scheduler.LambdaLR(it, lambda step: step / 4),
        lambda it: lr_scheduler.ReduceLROnPlateau(it, patience=1),
        warm_up_and_decay,
    ],
)
def test_a_scheduler_moves_the_rate_of_rows_and_dense_weights(join, style, schedule, mode):
    def script(side):
        scheduler = schedule(side.optimizer)
        for number in range(8):
            side.train(number)
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return scheduler.get_last_lr()

    compare(join(twins.settings(), mode), style, script)
    assert "swap" not in command("events", NAME)


def test_one_cycle_moves_the_momentum_too(join, style):
    def script(side):
        scheduler = lr_scheduler.OneCycleLR(side.optimizer, 0.2, total_steps=10)
        for number in range(9):
            side.optimizer.zero_grad()
            # Momentum moves only the rows that get a gradient, so all do.
            (twins.loss(side.model, number) + side.model.users(torch.arange(IDS)).mean()).backward()
            side.step()
            scheduler.step()

    compare(join(twins.settings(momentum=0.9)), style, script, momentum=0.9)


def test_each_optimizer_of_the_job_is_a_group(join):
    job = join(twins.settings(), 'optimizers.rows = { plugin = "adagrad", params = { lr = 2 } }')
    model = nn.Sequential(sateen.torch.Embedding(job, "t", 1, optimizer="rows"), nn.Linear(1, 1))
    optimizer = sateen.torch.Optimizer(job, model)
    rows, dense = optimizer.param_groups
    assert isinstance(optimizer, optim.Optimizer)
    assert (rows["optimizer"], rows["lr"], dense["lr"], len(dense["params"])) == ("rows", 2, 0.1, 2)

    model.append(nn.Linear(1, 1))
    optimizer.add_param_group({"params": model[2].parameters(), "lr": tensor(0.5)})
    bias = model[2].bias.item()
    model(tensor([1])).backward()
    optimizer.step()
    assert model[2].bias.item() == pytest.approx(bias - 0.5, abs=1e-6)

    for key, value, advice in [
        ("lr", -1, "lr"),
        ("momentum", 0.9, "job file"),
        ("schedule", "cosine", "sateen swap"),
    ]:
        usual, dense[key] = dense[key], value
        with refused(advice):
            optimizer.step()
        dense[key] = usual
    for call in [optimizer.state.clear, lambda: optimizer.state[model[1].bias]]:
        with refused("`state_dict()`"):
            call()
    assert job.current_step == 1


@pytest.mark.parametrize("first", [0.001, 2 * twins.RATE])
def test_the_rows_rate_keeps_its_ratio_to_that_of_a_local_optimizer(job, first):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = optim.Adam(embedding.parameters(), lr=first)
    optimizer.param_groups[0]["lr"] = first / 2
    embedding(tensor([1])).backward()
    optimizer.step()
    job.step()
    assert embedding(tensor([1])).item() == pytest.approx(-0.05)


@pytest.mark.parametrize(
    ("plugin", "kind", "params"),
    [
        (None, optim.Adagrad, {"lr_decay": 0.5, "eps": 0.1}),
        ("plugin = 'sgd', params.clip_value = 100", optim.SGD, {}),
        ("plugin = 'adam'", optim.Adam, {"betas": (0.5, 0.6)}),
        ("plugin = 'adamw'", optim.AdamW, {"weight_decay": 0.5}),
    ],
)
def test_values_that_the_job_leaves_out_are_those_of_a_local_optimizer_of_its_kind(
    join, plugin, kind, params
):
    def script(side):
        for number in range(3):
            side.optimizer.zero_grad()
            (twins.loss(side.model, number) + side.model.users(torch.arange(IDS)).mean()).backward()
            side.step()

    job = join(f"optimizers.default = {{ {plugin} }}" if plugin else "")
    compare(job, "local", script, kind=kind, **params)


def test_each_step_around_a_swap_has_the_rate_that_suits_its_plugin(join):
    job = join('optimizers = { default.plugin = "sgd", other.plugin = "sgd" }')
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = optim.SGD(embedding.parameters(), 0.5)

    def has_rate(rate):
        for _ in range(3):
            optimizer.zero_grad()
            (before := embedding(tensor([1]))).backward()
            optimizer.step()
            job.step()
            assert (before - embedding(tensor([1]))).item() == pytest.approx(rate, abs=1e-5)

    has_rate(0.5)
    job.swap("other", "sgd", lr=5)
    has_rate(0.5)
    job.swap("default", "sgd", clip_value=10)
    has_rate(0.5)
    job.swap("default", "sgd", lr=0.001)
    has_rate(0.001)
    job.swap("default", "adam", lr=0.001)
    has_rate(0.001)
    job.swap("default", "sgd")
    has_rate(0.5)
    optimizer.param_groups[0]["lr"] /= 2
    has_rate(0.25)
    job.swap("default", "adam", lr=0.001)
    has_rate(0.0005)
    job.swap("default", "sgd", lr=0.001)
    has_rate(0.0005)
    job.swap("default", "sgd", lr=0.5)
    has_rate(0.25)
    job.swap("default", "sgd", lr=0.1)
    has_rate(0.05)


@pytest.mark.parametrize("params", [{}, {"lr": 0.2}])
def test_the_first_step_after_a_swap_has_the_values_of_a_group_with_its_own_rate(job, params):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = optim.Adagrad([{"params": embedding.parameters(), "lr": 0.4}], lr=0.2, eps=1)
    assert moved(job, embedding, optimizer) == twins.RATE
    job.swap("default", "adagrad", **params)
    assert moved(job, embedding, optimizer) == 0.4 / (1 + 1)


def test_a_default_rate_that_equals_the_jobs_brings_no_rate_from_another_algorithm(join):
    job = join(twins.settings("adam", lr=0.001))
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = optim.SGD([{"params": embedding.parameters(), "lr": 0.5}])
    assert moved(job, embedding, optimizer) == 0.001


@pytest.mark.parametrize(("kind", "rate"), [(optim.SGD, 0.5), (optim.Adam, twins.RATE)])
def test_a_rate_that_began_at_zero_reaches_the_rows_only_from_the_same_kind(job, kind, rate):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = kind(embedding.parameters(), lr=0)
    assert moved(job, embedding, optimizer) == 0
    optimizer.param_groups[0]["lr"] = 0.5
    assert moved(job, embedding, optimizer) == rate


def test_a_rate_in_a_tensor_that_passes_the_jobs_keeps_its_ratio(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = optim.SGD(embedding.parameters(), lr=tensor(2 * twins.RATE))
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        assert moved(job, embedding, optimizer) == twins.RATE / 2**step
        scheduler.step()


def test_an_optimizer_of_another_class_is_measured_from_its_own_first_rate(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    for kind, own, rows in [(optim.Adam, 1e-3, 0.1), (optim.SGD, 0.5, 0.1), (optim.SGD, 0.1, 0.02)]:
        assert moved(job, embedding, kind(embedding.parameters(), own)) == rows


def test_a_table_whose_optimizer_is_gone_has_the_jobs_rate(job, style):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = Side(job, style, given=embedding).optimizer
    optimizer.param_groups[0]["lr"] = 0
    embedding(tensor([1])).backward()
    optimizer.step()
    assert embedding(tensor([1])).item() == 0
    del optimizer
    gc.collect()
    assert moved(job, embedding) == twins.RATE


@pytest.mark.parametrize("key", ["weight_decay", "momentum"])
def test_a_decay_or_momentum_of_the_rows_group_is_pointed_out(job, key):
    embedding = sateen.torch.Embedding.from_pretrained(job, "t", torch.ones(2, 1), freeze=False)
    optimizer = optim.SGD([{"params": embedding.parameters(), key: 0.5}], twins.RATE)
    with pytest.warns(match=f"get no `{key}`"):
        assert moved(job, embedding, optimizer) == twins.RATE


def test_a_shadow_run_gives_both_plugins_the_values_of_a_local_optimizer(join):
    job = join('optimizers.default.plugin = "sgd"')
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = optim.SGD(embedding.parameters(), 0.5)
    for params, size in [(["--param", "lr=0.125"], "0.250"), ([], "1.000")]:
        with ThreadPoolExecutor() as pool:
            told = pool.submit(command, "swap", NAME, "default", "sgd", "--shadow", *params)
            while not told.done():
                moved(job, embedding, optimizer)
        assert f"{size} times the size" in told.result()


def test_a_value_that_the_job_leaves_out_and_the_rows_cannot_take_is_pointed_out(join):
    side = Side(join(""), kind=optim.Adagrad, initial_accumulator_value=0.1)
    with pytest.warns(match="get no `initial_accumulator_value`"):
        side.train(0)


@pytest.mark.parametrize("own", [{"lr": 1.0}, {"lr": 0.0}, {"maximize": True}])
def test_the_rows_follow_a_group_of_their_own(job, own):
    def script(side):
        groups = (
            {"params": side.model.users.parameters(), **own},
            {"params": side.model.top.parameters()},
        )
        side.optimizer = optim.SGD(groups, twins.RATE)
        side.train(0, 1)

    compare(job, "local", script)


def test_the_rows_are_maximized_with_the_dense_weights_or_the_step_raises(job):
    plain, ours = Side(maximize=True), Side(job, maximize=True)
    plain.train(0, 1)
    ours.train(0, 1)
    twins.assert_same(twins.values(ours.model), twins.values(plain.model))
    job.swap("default", "lion")
    with pytest.raises(sateen.InvalidError, match="has no `maximize`"):
        ours.train(2, 3)


def test_a_decay_that_the_rows_do_not_get_is_pointed_out(job):
    with pytest.warns(match="get no `weight_decay`"):
        Side(job, weight_decay=0.5).train(0)


def disagree(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = sateen.torch.Optimizer(job, embedding)
    optimizer.param_groups[0]["lr"] = [2, 5][job.instance]
    embedding(tensor([1])).backward()
    optimizer.step()
    return embedding(tensor([1])).item()


def test_of_trainers_that_disagree_the_first_sets_the_rate():
    assert run(disagree, twins.settings(), trainers=2) == [-2, -2]


def test_a_swap_sets_what_the_program_has_not(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = sateen.torch.Optimizer(job, embedding)
    (group,) = optimizer.param_groups

    def step():
        before = embedding(tensor([1]))
        optimizer.zero_grad()
        before.backward()
        optimizer.step()
        return (before - embedding(tensor([1]))).item()

    def swap(rate):
        command("swap", NAME, "default", "sgd", "--param", f"lr={rate}")
        step()

    swap(0.5)
    assert (group["lr"], step()) == (0.5, pytest.approx(0.5, abs=1e-2))
    group["lr"] = 0.25
    with pytest.warns(match="this program has set 0.25, which wins"):
        swap(2)
    assert (group["lr"], step()) == (0.25, pytest.approx(0.25, abs=1e-2))


def test_a_value_and_a_scheduler_outlast_a_plugin_that_has_no_such_parameter(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = sateen.torch.Optimizer(job, embedding)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step():
        before = embedding(tensor([1]))
        optimizer.zero_grad()
        before.backward()
        optimizer.step()
        scheduler.step()
        return (before - embedding(tensor([1]))).item()

    step()
    job.swap("default", sateen.optimizer(lambda w, g: w - g))
    with pytest.warns(match="has no `lr` since a swap"):
        step()
    assert step() == pytest.approx(1)
    job.swap("default", "sgd", lr=5)
    with pytest.warns(match="which wins"):
        assert step() == pytest.approx(twins.RATE / 8, abs=1e-5)
    assert step() == pytest.approx(twins.RATE / 16, abs=1e-5)


def test_a_scheduler_that_is_at_the_jobs_rate_wins_over_a_swap_in_every_step(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = sateen.torch.Optimizer(job, embedding)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1)

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            embedding(tensor([1])).backward()
            optimizer.step()
            scheduler.step()

    train()
    job.swap("default", "sgd", lr=5)
    with pytest.warns(match="which wins"):
        train()
    assert embedding(tensor([1])).item() == pytest.approx(-6 * twins.RATE)


def test_a_scheduler_is_refused_if_the_plugin_has_no_rate(job):
    embedding = sateen.torch.Embedding(job, "t", 1)
    job.swap("default", sateen.optimizer(lambda w, g: w - 0.01 * g))
    job.step()
    job.step()
    optimizer = sateen.torch.Optimizer(job, embedding)
    with refused("`default` has no `lr` for this `StepLR`"):
        lr_scheduler.StepLR(optimizer, 2)
