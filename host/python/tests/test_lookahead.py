"""`lookahead` gives the bits of a plain loop."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from harness import ASYNC, NAME, SGD, command, group, refused, results, run, start, status, until
from torch import nn, tensor

from sateen import _native
from sateen.torch import EmbeddingBagCollection, Optimizer

ADAGRAD = 'optimizers.default = { plugin = "adagrad", params = { lr = 0.1 } }'
TABLES = {
    "plain": 16,
    "capped": {"dim": 3, "max_rows": 100},
    "aging": {"dim": 4, "evict_after": 2, "admit_after": 2},
    "narrow": {"dim": 5, "dtype": "bfloat16", "transfer": "float16"},
}
STEPS, GATES = 60, (15, 30, 45)


def batch(instance, number):
    generator = torch.Generator().manual_seed(1000 * instance + number)
    return {name: torch.randint(300, (32, 3), generator=generator) for name in [*TABLES, "shared"]}


def trains(job, how):
    """Returns every value that it has looked up."""
    torch.manual_seed(1)
    tables = EmbeddingBagCollection(job, TABLES, {"shared": "plain"}, scale=0.5)
    model = nn.ModuleDict({"tables": tables, "top": nn.Linear(44, 1)})
    optimizer, seen = Optimizer(job, model), []
    batches = ((it, batch(job.instance, it)) for it in range(STEPS))
    for number, features in (
        batches if how == "plain" else tables.lookahead(batches, lambda it: it[1])
    ):
        seen.append(tables(features).values())
        model.top(seen[-1]).tanh().square().mean().backward()
        if how == "disturbed" and number in GATES:
            Path(f"at-{number}").touch()
            until("the test to go on", Path(f"past-{number}").exists)
        if number % 7 == job.instance:
            tables["plain"].table.delete(range(number, 300, 5))
            tables["narrow"].table.assign([number], [[1, 2, 3, 4, 5]])
        if number % 10 != 4:
            optimizer.step()
            optimizer.zero_grad()
        if number % 20 == 9 and job.instance == 1:
            tables["plain"].weight.data[torch.arange(50)] = torch.full((50, 16), number / 100)
    return torch.cat(seen).detach()


def digest():
    return json.loads(command("checkpoint", "inspect", status()["checkpoint"], "--json"))["digest"]


def test_two_trainers_have_a_plain_runs_bits_through_edits_eviction_scaling_and_a_death():
    plain = run(trains, ADAGRAD, trainers=2, argument="plain")
    expected = digest()
    ahead = run(trains, ADAGRAD, trainers=2, servers=2, argument="ahead")
    assert all(map(torch.equal, ahead, plain)) and digest() == expected

    servers = "servers = { instances = 2, replicas = 2 }"
    start(ADAGRAD, servers, group("workers", trains, 2), argument="disturbed")

    def kill():
        os.kill(status()["groups"]["servers"]["instances"][0]["pid"], signal.SIGKILL)

    changes = [lambda: command("scale", NAME, "servers=4"), kill]
    changes.append(lambda: command("scale", NAME, "servers=2"))
    for gate, change in zip(GATES, changes, strict=True):
        until("the trainers to be within a step", Path(f"at-{gate}").exists)
        change()
        Path(f"past-{gate}").touch()
    assert all(map(torch.equal, results(), plain)) and digest() == expected
    assert "job-rewound" not in command("events", NAME, "--json")


def counting(job):
    return EmbeddingBagCollection(job, {"t": 1}, init="zeros"), {"t": tensor([7])}


def count(job, tables, features):
    values = tables(features).values()
    (-values).sum().backward()
    job.step()
    return values.item()


@pytest.mark.parametrize("mode", ["", ASYNC])
def test_it_sees_every_step_also_of_batches_that_are_skipped_or_repeated(join, mode):
    job = join(SGD, mode)
    (tables, features), seen = counting(job), []
    for number in tables.lookahead(range(8), lambda _: features):
        seen += [count(job, tables, features) for _ in range(number % 3)]
    assert seen == list(range(7)) and not tables["t"].weight.home.session.ahead


def test_it_sees_what_changes_within_a_step(job):
    tables, features = counting(job)
    changes = [
        lambda: tables["t"].table.warm_start([7], [[5]]),
        lambda: tables.load_state_dict({"t.weight": torch.full((8, 1), 20.0)}),
        lambda: tables["t"].weight.data.__setitem__(tensor([7]), tensor([[40.0]])),
    ]
    seen = []
    for change in tables.lookahead(changes, lambda _: features):
        job.step()
        change()
        seen.append(count(job, tables, features))
    assert seen == [5, 20, 40]


def test_a_call_with_other_ids_is_a_plain_one(job):
    tables, features = counting(job)
    for _ in tables.lookahead([{"t": tensor([1])}] * 3):
        seen = count(job, tables, features)
    assert seen == 2


def test_a_bad_batch_fails_in_its_turn(job):
    tables, features = counting(job)

    def fails():
        yield from [features, features]
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        for it in tables.lookahead(fails()):
            count(job, tables, it)
    with refused("no feature `u`"):
        for it in tables.lookahead([features, {"u": tensor([1])}]):
            count(job, tables, it)
    assert job.current_step == 3


def test_each_call_uses_what_was_fetched_for_it(job, monkeypatch):
    (tables, features), made, usual = counting(job), [], _native.Lookups
    monkeypatch.setattr(_native, "Lookups", lambda *given: made.append(given[2]) or usual(*given))
    assert [count(job, tables, it) for it in tables.lookahead([features] * 3)] == [0, 1, 2]
    assert made == [True] * 3


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_loader_that_fills_one_tensor_again_is_refused(job, dtype):
    tables, features = counting(job)[0], {"t": tensor([7], dtype=dtype)}
    with refused("changed a batch's ids in place"):
        for it in tables.lookahead({"t": features["t"].add_(1)} for _ in range(3)):
            count(job, tables, it)
    assert job.current_step == 0
