"""How steps end, and changes between them, give plain PyTorch's result."""

import warnings
from pathlib import Path

import pytest
import torch
import twins
from harness import refused, run, status
from torch import nn, optim, tensor
from twins import IDS, Side, assert_same, compare

import sateen.torch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def job(join):
    return join(twins.settings())


def test_a_new_layer_begins_with_its_own_values(job):
    def script(side):
        side.train(0)
        torch.manual_seed(2)
        side.model.top[1] = nn.Linear(twins.DIM, 1)
        side.optimizer = Side(side.job, "served", given=side.model).optimizer
        side.train(1)

    compare(job, "served", script)


def normalizes_first(job):
    embedding, norm = sateen.torch.Embedding(job, "t", 1), nn.BatchNorm1d(1)
    model = nn.ModuleList([embedding, norm])
    optimizer = optim.SGD(model.parameters(), twins.RATE)
    for _ in range(3):
        optimizer.zero_grad()
        (norm(torch.rand(4, 1) + job.instance) * embedding(torch.arange(4))).sum().backward()
        optimizer.step()
    return job.current_step, norm.num_batches_tracked.item()


def test_a_step_that_is_left_out_ends_before_the_next_batch():
    assert run(normalizes_first, twins.settings(), trainers=2) == [(3, 3)] * 2


def test_a_change_in_place_between_steps_holds(job, style):
    def script(side):
        linear, rows = side.model.top[1], side.model.users.weight
        for change in [
            lambda: nn.init.ones_(linear.weight),
            lambda: linear.weight.data.clamp_(-0.5, 0.5),
            lambda: linear.bias.detach().numpy().fill(3),
            lambda: setattr(linear.weight, "data", linear.weight.data * 2),
            lambda: side.model.top[0].reset_running_stats(),
            lambda: rows.data.__setitem__(2, 0.5),
            lambda: rows.data.__setitem__(tensor([4, 1]), torch.eye(2, 3)),
            lambda: rows.data.copy_(torch.arange(IDS * 3.0).view(IDS, 3) / 50),
        ]:
            change()
            side.train(0)
        kept = rows.detach().clone()
        side.train(1)
        rows.data = kept
        side.backward(2)
        linear.weight.data.mul_(0.5)
        side.step()

    compare(job, style, script)


def test_two_embeddings_can_be_tied(job):
    first, second = (sateen.torch.Embedding(job, name, 1, init="zeros") for name in "ab")
    second.weight = first.weight
    optimizer = sateen.torch.Optimizer(job, nn.ModuleList([first, second]))
    (first(tensor([1])) + second(tensor([1]))).backward()
    optimizer.step()
    assert second(tensor([1])).item() == first(tensor([1])).item() == pytest.approx(-0.2)


def never_ends_a_step(job, chosen):
    model = twins.model(job)
    optimizer = optim.SGD((model if chosen == "all" else model.top).parameters(), twins.RATE)
    for number in range(5):
        optimizer.zero_grad()
        twins.loss(model, number).backward()
        optimizer.step()


@pytest.mark.parametrize("chosen", ["all", "dense"])
def test_a_local_optimizer_needs_no_step_of_the_job(chosen):
    run(never_ends_a_step, twins.settings(), 'checkpoint.dir = "saved"', argument=chosen)
    assert status()["step"] == 5
    plain = Side()
    plain.train(*range(5))
    assert_same(twins.exported("saved"), twins.values(plain.model))


def test_an_optimizer_counts_if_it_trains_the_model_and_only_then(job):
    embedding, top = sateen.torch.Embedding(job, "t", 1, init="zeros"), nn.Linear(1, 1)
    optimizer, unrelated = optim.SGD(top.parameters()), Side()
    embedding(tensor([1])).backward()
    unrelated.train(0, 1)
    assert job.current_step == 0
    top(embedding(tensor([2]))).backward()
    optimizer.step()
    assert (job.current_step, len(embedding.table)) == (1, 2)
    # This one was taken already. The next has news of its own.
    job.step()
    assert job.current_step == 1
    embedding.table.delete([1])
    job.step()
    assert (job.current_step, len(embedding.table)) == (2, 1)


def test_several_local_optimizers_share_a_step_and_a_new_one_has_no_state(join):
    def script(side):
        for rate in [0.1, 0.05]:
            parts = side.model.users, side.model.top
            optimizers = [optim.Adagrad(it.parameters(), rate, eps=1e-4) for it in parts]
            for number in range(3):
                side.backward(number)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                side.end_step()

    job = join(twins.settings("adagrad", eps=1e-4))
    compare(job, "local", script)
    assert job.current_step == 6


def test_clearing_a_local_optimizers_state_clears_that_of_the_rows(join):
    def script(side):
        for _ in range(2):
            side.train(0, 0)
            side.optimizer.state.clear()

    compare(join(twins.settings(momentum=0.9)), "local", script, momentum=0.9)


def test_two_optimizers_cannot_take_turns_on_one_name(job):
    models = nn.Linear(1, 1), nn.Linear(1, 1)
    with pytest.warns(match="another Optimizer has"):
        optimizers = [sateen.torch.Optimizer(job, it) for it in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        model(torch.ones(1)).backward()
        optimizer.step()
    with refused("another Optimizer", "nn.ModuleDict"):
        optimizers[0].step()
    models[1].load_state_dict(models[1].state_dict(), assign=True)
    with refused("`weight` was replaced"):
        optimizers[1].step()


def test_local_parameters_can_move_to_the_servers(job):
    def script(side):
        side.train(0, 1)
        if side.job:
            side.optimizer, side.style = sateen.torch.Optimizer(job, side.model), "served"
        side.train(2, 3)

    compare(job, "local", script)


def test_a_compiled_model_with_padding_trains(job, style):
    def script(side):
        compiled = torch.compile(side.model, backend="aot_eager")
        for number in range(3):
            side.optimizer.zero_grad()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                twins.loss(compiled, number).backward()
            side.step()

    compare(job, style, script, options={"padding_idx": 3})


def under_ddp(job, style):
    group = Path("group").absolute().as_uri()
    torch.distributed.init_process_group("gloo", group, rank=job.instance, world_size=2)
    model = nn.parallel.DistributedDataParallel(twins.model(job).eval())
    served = style == "served"
    optimizer = sateen.torch.Optimizer(job, model) if served else optim.SGD(model.parameters(), 0.1)
    for number in range(4):
        optimizer.zero_grad()
        twins.loss(model, 2 * number + job.instance).backward()
        if number % 2:
            with refused("under DDP", "`clip_grad_norm_`"):
                model.module.users.weight.grad.norm()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        served or job.step()
    torch.distributed.destroy_process_group()


def test_a_model_under_ddp_trains_and_keeps_its_names(style, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run(under_ddp, twins.settings(), 'checkpoint.dir = "saved"', trainers=2, argument=style)
    plain = Side()
    plain.model.eval()
    for number in range(4):
        plain.optimizer.zero_grad()
        (sum(twins.loss(plain.model, 2 * number + it) for it in range(2)) / 2).backward()
        if number % 2:
            nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1)
        plain.step()
    assert_same(twins.exported("saved"), twins.values(plain.model))
