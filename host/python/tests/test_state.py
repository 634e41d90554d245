"""`state_dict`, `load_state_dict` and copies give plain PyTorch's result."""

import copy
import io
from pathlib import Path

import pytest
import torch
import twins
from harness import ASYNC, NAME, refused, run, until
from torch import nn, optim, tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from twins import Side, assert_same, compare

import sateen.torch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def job(join):
    return join(twins.settings())


def through_a_file(value, **named):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **named)


@pytest.mark.parametrize(
    "keep", [copy.deepcopy, through_a_file, lambda state: {k: v.clone() for k, v in state.items()}]
)
def test_a_state_that_is_loaded_again_is_the_model_for_all(job, style, keep):
    def script(side):
        side.train(0, 1)
        best = keep(side.model.state_dict())
        side.train(2, 3)
        assert str(side.model.load_state_dict(best)) == "<All keys matched successfully>"
        if side.job:
            with sateen.connect(NAME) as reader:
                assert_same(twins.values(twins.empty(reader)), twins.values(side.model))
        restored = twins.values(side.model)
        side.train(4)
        return restored

    compare(job, style, script)
    assert job.current_step == 5


def test_loading_removes_later_rows_and_misses_no_key(job):
    embedding = sateen.torch.Embedding(job, "t", 2)
    optimizer, ids = sateen.torch.Optimizer(job, embedding), tensor([-1, 2**62])
    states, rows = [], []
    for one in ids:
        states.append(embedding.state_dict())
        rows.append(embedding(ids))
        optimizer.zero_grad()
        embedding(one).sum().backward()
        optimizer.step()
    assert [it["ids"].tolist() for it in states] == [[], [-1]]
    for count in [1, 0]:
        embedding.prefetch(ids)
        embedding.load_state_dict(states[count])
        assert len(embedding.table) == count and torch.equal(embedding(ids), rows[count])
    with pytest.raises(RuntimeError, match='Missing key.*"weight"'):
        embedding.load_state_dict({})


def test_before_training_stored_rows_win(job):
    embedding = sateen.torch.Embedding(job, "t", 1)
    embedding.load_state_dict({})
    embedding.load_state_dict({"weight": torch.ones(1, 1)})
    with pytest.warns(match="has other rows"):
        embedding.load_state_dict({"weight": torch.full((2, 1), 5.0)})
    assert embedding(tensor([0, 1])).tolist() == [[1], [5]]


def test_a_state_for_a_second_model_leaves_the_trained_one_alone(job, style):
    def script(side):
        target = twins.empty(side.job)
        target.load_state_dict(side.model.state_dict())
        side.train(0)
        best = {name: it.clone() for name, it in side.model.state_dict().items()}
        side.train(1)
        second = twins.empty(side.job)
        second.load_state_dict(best)
        side.train(2)
        return twins.values(second), twins.values(target)

    compare(job, style, script)


def test_a_state_that_was_not_copied_moves_on_with_the_model(job, style):
    def script(side):
        side.train(0)
        state = side.model.state_dict()
        side.train(1)
        side.model.load_state_dict(state)

    compare(job, style, script)


def test_a_frozen_module_on_the_same_table_is_restored_with_the_model(job):
    side = Side(job)
    side.model.frozen = sateen.torch.Embedding(job, "users", twins.DIM, freeze=True)
    side.train(0)
    best = copy.deepcopy(side.model.state_dict())
    side.train(1)
    side.model.load_state_dict(best)
    assert_same(side.model.state_dict(), best)


def test_an_evaluator_that_loads_a_state_gets_that_model_and_changes_nothing(job):
    side = Side(job)
    side.train(0)
    best = {name: it.clone() for name, it in side.model.state_dict().items()}
    side.model.users.table.delete([1])
    side.train(1)
    with sateen.connect(NAME) as reader:
        model = twins.empty(reader).eval()
        model(tensor([1]))
        model.load_state_dict(best)
        assert_same(dict(model.state_dict()), best)
    assert not side.model.users.table.contains([1]).any()


def restores_over_another(job):
    side = Side(job, "served")
    side.train(0)
    if job.instance == 1:
        until("the state to be kept", Path("kept").exists)
        side.train(1, 2)
        return job.finish()
    best = copy.deepcopy(side.model.state_dict())
    Path("kept").touch()
    until("the other trainer", Path("workers-1.result").exists)
    side.model.load_state_dict(best)
    side.optimizer.pull()
    return assert_same(dict(side.model.state_dict()), dict(best))


@pytest.mark.filterwarnings("default")
def test_a_restore_in_async_mode_also_undoes_what_others_have_trained():
    run(restores_over_another, twins.settings(), ASYNC, trainers=2)


def test_an_optimizers_state_goes_back_with_the_model(join, style):
    def script(side):
        side.train(0, 1)
        kept = through_a_file([side.model.state_dict(), side.optimizer.state_dict()])
        side.optimizer.param_groups[0]["lr"] = 0.5
        side.train(2, 3)
        side.model.load_state_dict(kept[0])
        side.optimizer.load_state_dict(kept[1])
        side.train(4, 5)
        return {key: own["sum"] for key, own in side.optimizer.state_dict()["state"].items()}

    named = {"lr_decay": 0.1, "eps": 1e-4}
    compare(join(twins.settings("adagrad", **named)), style, script, kind=optim.Adagrad, **named)


def test_training_goes_on_from_the_states_of_plain_pytorch(join, style):
    job, plain = join(twins.settings("adagrad", eps=1e-4)), Side(kind=optim.Adagrad, eps=1e-4)
    plain.train(0, 1)
    model = twins.empty(job)
    model.load_state_dict(plain.model.state_dict())
    ours = Side(job, style, optim.Adagrad, eps=1e-4, given=model)
    ours.optimizer.load_state_dict(copy.deepcopy(plain.optimizer.state_dict()))
    for side in plain, ours:
        side.train(2, 3)
    assert_same(twins.values(ours.model), twins.values(plain.model))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda it: through_a_file(it, weights_only=False)]
)
def test_a_copy_stays_as_it_was_and_needs_no_job(job, style, clone):
    plain, ours, copies = Side(), Side(job, style), []
    unseen = ours.model.users(tensor([2**40]))
    for side in plain, ours:
        side.train(0)
        copies.append(clone(side.model))
        side.train(1, 2)
    job.close()
    assert_same(twins.values(copies[1]), twins.values(copies[0]))
    assert torch.equal(copies[1].users(tensor([2**40])), unseen)
    twins.loss(copies[1], 0).backward()
    with refused("the copy of table `users`", "cannot be trained"):
        optim.SGD(copies[1].parameters()).step()


@pytest.mark.parametrize("named", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.5)}])
def test_weights_can_be_averaged(job, style, named):
    def script(side):
        averaged = AveragedModel(side.model, **named)
        for number in range(4):
            side.train(number)
            averaged.update_parameters(side.model)
        return twins.values(averaged.module)

    compare(job, style, script)


def test_a_copy_can_be_averaged_by_hand_and_loaded(job, style):
    def script(side):
        first, second = copy.deepcopy(side.model), copy.deepcopy(side.model)
        side.train(0, 1)
        with torch.no_grad():
            for own, new in zip(first.parameters(), side.model.parameters(), strict=True):
                own.mul_(0.5).add_(new, alpha=0.5)
        for own, new in zip(*(it.state_dict().values() for it in (second, first)), strict=True):
            if own.is_floating_point():
                own.copy_(0.5 * own + 0.5 * new)
        side.model.load_state_dict(second.state_dict())

    compare(job, style, script)


def test_an_average_takes_in_rows_that_are_new(job):
    embedding = sateen.torch.Embedding(job, "t", 2)
    optimizer, ids, seen = sateen.torch.Optimizer(job, embedding), tensor([-7, 5, 99]), []
    averaged = AveragedModel(embedding)
    for one in ids:
        optimizer.zero_grad()
        embedding(one).sum().backward()
        optimizer.step()
        averaged.update_parameters(embedding)
        seen.append(embedding(ids))
    assert_same(averaged(ids), torch.stack(seen).mean(0))


def test_a_table_beyond_the_limit_is_not_copied(join, style, monkeypatch):
    side = Side(join(twins.settings("adagrad")), style, optim.Adagrad)
    side.train(0)
    monkeypatch.setattr("sateen.torch._table._storage.MAX_COPY_BYTES", 100)
    model = side.model
    for call in [model.state_dict, side.optimizer.state_dict, lambda: copy.deepcopy(model)]:
        with refused("table `users`", "`job.save()`"):
            call()


def both_restore(job, style):
    side = Side(job, style)
    side.train(job.instance)
    best, expected = copy.deepcopy(side.model.state_dict()), twins.values(side.model)
    side.train(2 + job.instance)
    side.model.load_state_dict(best)
    assert_same(twins.values(side.model), expected)
    return expected


def test_a_state_that_the_trainers_load_last_is_the_jobs_model(style):
    saving = 'checkpoint.dir = "saved"'
    first, _ = run(both_restore, twins.settings(), saving, trainers=2, servers=2, argument=style)
    assert_same(twins.exported("saved"), first)


def test_a_module_follows_a_change_of_type_with_its_gradient(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = sateen.torch.Optimizer(job, nn.Sequential(embedding))
    embedding(tensor([1])).backward()
    assert embedding.double().weight.grad.norm().dtype == torch.float64
    optimizer.step()
    assert_same(embedding(tensor([1])), tensor([[-0.1]], dtype=torch.float64))
