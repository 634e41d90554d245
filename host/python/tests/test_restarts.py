"""The whole model comes back after a restart or a rewind, and reaches evaluators and exports."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import twins
from harness import ASYNC, NAME, command, group, refused, results, run, start, status
from torch import nn, optim, tensor
from torch.optim import lr_scheduler
from twins import IDS, Side, assert_same

import sateen.torch
from sateen.torch import Embedding, EmbeddingBag, load_export

STEPS = 12
ADAGRAD = twins.settings("adagrad", eps=1e-4)
SAVED = 'checkpoint.dir = "saved"'


def once(name):
    """True only in the first process that asks."""
    is_first = not Path(name).exists()
    Path(name).touch()
    return is_first


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_a_server():
    os.kill(status()["groups"]["servers"]["instances"][0]["pid"], signal.SIGKILL)


def scheduled(job, case):
    """`case` is the style, the scheduler's period, the last step, and the faults by step."""
    style, period, last, faults = case
    instance = job.instance if job else 0
    side = Side(job, style, optim.Adagrad, eps=1e-4)
    scheduler = lr_scheduler.ExponentialLR(side.optimizer, 0.8)
    for step in range(job.current_step if job else 0, last):
        side.optimizer.zero_grad()
        side.backward(step + 100 * instance)
        if step in faults and instance == job.instances - 1 and once(f"fault-{step}"):
            faults[step]()
        side.step()
        if (step + 1) % period == 0:
            scheduler.step()
    return twins.values(side.model)


def restarting(function, *settings, trainers=1, argument):
    """As `run`, for trainers that may die."""
    workers = group("workers", function, trainers).replace("max_restarts = 0", "max_restarts = 9")
    start(*settings, SAVED, workers, argument=argument)
    return results()


@pytest.mark.parametrize(("mode", "period"), [("", 1), ("", 3), (ASYNC, 1)])
def test_a_killed_trainer_goes_on_with_buffers_optimizer_and_schedule(style, mode, period):
    case = style, period, STEPS, {6: kill_self, 10: kill_self}
    (ours,) = restarting(scheduled, ADAGRAD, mode, argument=case)
    assert status()["groups"]["workers"]["instances"][0]["restarts"] == 2
    plain = scheduled(None, (style, period, STEPS, {}))
    assert_same(ours, plain)
    assert_same(twins.exported("saved"), plain)


def test_each_trainer_gets_its_own_local_weights_back():
    undisturbed = restarting(scheduled, ADAGRAD, trainers=2, argument=("local", 1, STEPS, {}))
    disturbed = restarting(
        scheduled, ADAGRAD, trainers=2, argument=("local", 1, STEPS, {5: kill_self})
    )
    assert Path("fault-5").exists()
    assert not torch.equal(*(it["top.1.weight"] for it in undisturbed))
    torch.testing.assert_close(disturbed, undisturbed, rtol=0, atol=0)


def test_a_rewind_takes_the_whole_model_to_one_step(style):
    saving = "checkpoint.every_steps = 4"
    (ours,) = restarting(
        scheduled, ADAGRAD, saving, argument=(style, 1, STEPS, {10: kill_a_server})
    )
    assert "job-rewound" in command("events", NAME, "--json")
    assert_same(ours, scheduled(None, (style, 1, STEPS, {})))


def test_a_resumed_job_goes_on_as_if_it_had_not_ended(style):
    run(scheduled, ADAGRAD, SAVED, argument=(style, 1, 5, {}))
    (ours,) = run(scheduled, ADAGRAD, argument=(style, 1, STEPS, {}), flags=["--resume", "saved"])
    assert_same(ours, scheduled(None, (style, 1, STEPS, {})))


def in_two_phases(job, last):
    """It returns how far its last step has moved a row."""
    embedding = Embedding(job, "t", 1, init="zeros")
    for step in range(job.current_step, last):
        optimizer = optim.Adam(embedding.parameters(), 1e-3 if step < 2 else 1e-4)
        optimizer.zero_grad()
        (before := embedding(tensor([1]))).backward()
        optimizer.step()
        job.step()
    return (before - embedding(tensor([1]))).item()


@pytest.mark.parametrize(
    ("flag", "job_rate", "rate"),
    [("--resume", 0.1, 0.01), ("--resume", 0.5, 0.5), ("--warm-start", 0.1, 0.1)],
)
def test_a_resume_keeps_the_rate_of_a_later_phase_unless_the_job_has_another(flag, job_rate, rate):
    assert run(in_two_phases, twins.settings(), SAVED, argument=3) == [pytest.approx(0.01)]
    resumed = run(in_two_phases, twins.settings(lr=job_rate), argument=5, flags=[flag, "saved"])
    assert resumed == [pytest.approx(rate, rel=1e-4)]


def warms_up(job, style):
    side = Side(job, style)
    scheduler = lr_scheduler.LinearLR(side.optimizer, 0.25, total_iters=2)
    for step in range(job.current_step if job else 0, 6):
        if job and step == 4 and once("killed"):
            kill_self()
        side.train(step)
        scheduler.step()
    return twins.values(side.model)


def test_a_warm_up_that_has_ended_at_the_given_rate_does_not_begin_again(style):
    (ours,) = restarting(warms_up, twins.settings(), argument=style)
    assert Path("killed").exists()
    assert_same(ours, warms_up(None, style))


def sets_its_rate_by_hand(job, style):
    side = Side(job, style)
    for step in range(job.current_step if job else 0, 6):
        if job and step == 4 and once("killed"):
            kill_self()
        if step < 3:
            side.optimizer.param_groups[0]["lr"] = 0.01 * (1 + step)
        side.train(step)
    return twins.values(side.model)


def test_a_rate_that_the_program_has_set_in_its_first_steps_comes_back(style):
    (ours,) = restarting(sets_its_rate_by_hand, twins.settings(), argument=style)
    assert Path("killed").exists()
    assert_same(ours, sets_its_rate_by_hand(None, style))


def one_cycle(optimizer):
    """It sets the momentum too."""
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)


def swapping(job, case):
    """It swaps in steps 3 and 7."""
    has_rate, last, fatal_step = case
    side = Side(job, "served")
    scheduler = one_cycle(side.optimizer)
    for step in range(job.current_step, last):
        if step == 3 and has_rate:
            job.swap("default", "sgd", lr=0.5)
        elif step == 3:
            job.swap("default", sateen.optimizer(lambda w, g: w - 0.01 * g))
        elif step == 7:
            job.swap("default", "sgd", lr=0.3, momentum=0.5)
        elif step == fatal_step and once("killed"):
            kill_self()
        side.train(step)
        scheduler.step()
    return side.optimizer.param_groups[0]["lr"], twins.values(side.model)


@pytest.mark.parametrize("has_rate", [True, False])
def test_a_schedule_goes_on_when_its_trainer_restarts_or_resumes_after_a_swap(has_rate):
    plain, settings = Side(), twins.settings(momentum=0.9)
    scheduler = one_cycle(plain.optimizer)
    for step in range(9):
        plain.train(step)
        scheduler.step()
    ((_, undisturbed),) = run(swapping, settings, argument=(has_rate, 9, None))
    # The first run ends just after the swap, before its trainer has kept anything about it.
    run(swapping, settings, SAVED, argument=(has_rate, 4, None))
    workers = group("workers", swapping).replace("max_restarts = 0", "max_restarts = 1")
    start(settings, workers, argument=(has_rate, 9, 6), flags=["--resume", "saved"])
    assert_same(results(), [(plain.optimizer.param_groups[0]["lr"], undisturbed)])
    assert Path("killed").exists()


def returns_to_the_first_rate(job, has_rate):
    side = Side(job, "served")
    (own,) = side.optimizer.param_groups
    for step in range(job.current_step, 5):
        if step == 1 and has_rate:
            job.swap("default", "sgd", lr=0.5)
        elif step == 1:
            job.swap("default", sateen.optimizer(lambda w, g: w - 0.01 * g))
        elif step == 2:
            own["lr"] = twins.RATE
        elif step == 4 and once("killed"):
            kill_self()
        side.train(step)
    return own["lr"]


@pytest.mark.parametrize("has_rate", [True, False])
def test_the_first_rate_that_a_group_has_again_after_a_swap_comes_back(has_rate):
    rates = restarting(returns_to_the_first_rate, twins.settings(), argument=has_rate)
    assert rates == [twins.RATE]
    assert Path("killed").exists()


def with_its_own_ways(job, style):
    """It loads and initializes after the optimizer is made, and moves its scheduler on itself."""
    side, first = Side(job, style), job.current_step if job else 0
    side.model.load_state_dict(twins.model().state_dict())
    nn.init.ones_(side.model.top[1].weight)
    scheduler = lr_scheduler.LambdaLR(side.optimizer, lambda step: 1 / (1 + first + step))
    for step in range(first, 8):
        if job and step == 4 and once("killed"):
            kill_self()
        side.train(step)
        scheduler.step()
    return twins.values(side.model)


def test_what_a_program_does_at_its_start_does_not_undo_training(style):
    (ours,) = restarting(with_its_own_ways, twins.settings(), argument=style)
    assert Path("killed").exists()
    assert_same(ours, with_its_own_ways(None, style))


def with_mishaps(job, argument=None):
    """It has a buffer that grows, a second model on its table, and an exit within a step."""
    side = Side(job)
    side.model.register_buffer("losses", torch.empty(0))
    if Path("first.pt").exists() and job:
        twins.empty(job).load_state_dict(torch.load("first.pt"), strict=False)
    for step in range(job.current_step if job else 0, 6):
        side.optimizer.zero_grad()
        loss = twins.loss(side.model, step)
        if job and step == 4 and once("exited"):
            sys.exit(1)
        side.model.losses = torch.cat([side.model.losses, loss.detach().view(1)])
        loss.backward()
        side.step()
        if step == 0:
            torch.save(side.model.state_dict(), "first.pt")
    return twins.values(side.model)


def test_a_restart_keeps_a_grown_buffer_and_nothing_of_an_open_step_or_a_second_model():
    (ours,) = restarting(with_mishaps, twins.settings(), argument=0)
    assert Path("exited").exists()
    assert_same(ours, with_mishaps(None))


def in_pieces(job, argument=None):
    """No module has both the table and the dense weights, and one parameter is in no module."""
    torch.manual_seed(1)
    users, top, scale = (
        twins.model(job).users,
        nn.Linear(twins.DIM, 1),
        torch.ones(1, requires_grad=True),
    )
    dense = optim.Adam([*top.parameters(), scale], 0.1)
    for step in range(job.current_step if job else 0, 8):
        if job and step == 4 and once("killed"):
            kill_self()
        dense.zero_grad()
        twins.loss(lambda ids: scale * top(users(ids)).squeeze(1), step).backward()
        dense.step()
        if job:
            job.step()
        else:
            users.weight.data -= twins.RATE * users.weight.grad
            users.zero_grad()
    return (scale * top(users(torch.arange(IDS)))).detach()


def test_a_model_without_a_parent_module_comes_back_too():
    (ours,) = restarting(in_pieces, twins.settings(), argument=0)
    assert Path("killed").exists()
    assert_same(ours, in_pieces(None))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_an_evaluator_is_never_behind_its_rows(join, style, has_optimizer):
    ours, plain = Side(join(twins.settings()), style), Side()
    with sateen.connect(NAME) as reader:
        model, ids = twins.model(reader).eval(), torch.arange(IDS)
        model(ids)
        for number in range(3):
            for side in ours, plain:
                side.model.train()
                side.train(number)
            if has_optimizer and number == 0:
                sateen.torch.Optimizer(reader, model)
            with torch.inference_mode():
                assert_same(model(ids), plain.model.eval()(ids))
        assert_same(twins.values(model), twins.values(plain.model))


def test_an_evaluator_is_told_if_its_names_are_not_the_jobs(join):
    Side(join(twins.settings())).train(0)
    with sateen.connect(NAME) as reader, pytest.warns(match="`0.top.0.weight` is not the job's"):
        nn.Sequential(twins.model(reader))(torch.arange(IDS))


def test_buffers_of_every_type_are_kept_exactly(job):
    kinds = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64]
    model = nn.ModuleDict({"users": Embedding(job, "users", 1)})
    for number, kind in enumerate(kinds):
        model.register_buffer(f"b{number}", torch.zeros(3, dtype=kind))
    model.register_buffer("graph", torch.eye(2).to_sparse())
    optimizer = sateen.torch.Optimizer(job, model)
    optimizer.step()
    model.b0[1], model.b1[2], model.b2[0], model.b3[1] = True, 255, -7, 2**62 + 1
    model.b4, model.b5 = torch.full((5,), 0.3).bfloat16(), tensor([torch.inf, 1e-300, 0.1]).double()
    command("checkpoint", "export", str(job.save()), "export")
    export = twins.load_file("export")
    for number in range(len(kinds)):
        own = getattr(model, f"b{number}")
        assert torch.equal(export[f"b{number}"].to(own.dtype), own)
    model.graph = model.graph * 2
    with refused("`graph` has changed", "persistent=False"):
        optimizer.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_export_has_the_statistics_and_fills_a_model_on_any_device(join, style, device):
    job = join(twins.settings())
    ours, plain = Side(job, style), Side()
    for side in ours, plain:
        side.train(0, 1, 2)
    command("checkpoint", "export", str(job.save("saved")), "export")
    with torch.device(device):
        served = twins.Model(nn.Embedding(1, twins.DIM))
    load_export(served, "export")
    assert_same(served.eval()(torch.arange(IDS)), plain.model.eval()(torch.arange(IDS)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": "uniform", "scale": 3},
        {"dtype": "bfloat16"},
        {"padding_idx": 0},
        {"init": "zeros"},
    ],
)
def test_an_export_gives_the_jobs_values_for_an_id_without_a_row(job, options):
    padding = {"padding_idx": options.get("padding_idx")}
    ours = nn.ModuleList([Embedding(job, "0", 5, **options), EmbeddingBag(job, "1", 5, **options)])
    plain = nn.ModuleList([nn.Embedding(1, 5, **padding), nn.EmbeddingBag(1, 5, **padding)])
    for part in ours:
        part(tensor([[7, 0]])).sum().backward()
    job.step()
    command("checkpoint", "export", str(job.save()), "export")
    load_export(plain, "export")
    ids = tensor([[7, 0, -1], [2**63 - 1, -(2**63), 8]])
    for part, theirs in zip(ours, plain, strict=True):
        assert torch.equal(theirs(ids), part(ids))
        program = torch.export.export(theirs, (ids + 0,)).module()
        torch.testing.assert_close(program(ids), part(ids), rtol=1e-5, atol=1e-8)


def test_a_stored_padding_row_is_in_the_export(join):
    job, options = join(twins.settings()), {"padding_idx": 3}
    Side(job, options=options).train(0)
    command("checkpoint", "export", str(job.save()), "export")
    load_export(served := twins.Model(nn.Embedding(4, twins.DIM, **options)), "export")
    assert torch.equal(served.users(tensor(3)), twins.model().users(tensor(3)))
