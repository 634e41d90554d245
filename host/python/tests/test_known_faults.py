"""Faults that other parameter servers have shipped."""

import numpy as np
import pytest
from harness import ASYNC, SGD, refused, run, status


def uneven(job):
    table, seen = job.table("t", 1), []
    for _ in range([5, 3][job.instance]):
        table.push([1], [[[2.0, 6.0][job.instance]]])
        job.step()
        seen.append(table.pull([1]).item())
    return seen


def test_trainers_with_uneven_batches_finish_and_the_job_completes():
    assert run(uneven, SGD, servers=2, trainers=2) == [[-4, -8, -12, -14, -16], [-4, -8, -12]]
    job = status()
    assert (job["state"], job["step"]) == ("completed", 5)
    instances = [it for group in job["groups"].values() for it in group["instances"]]
    assert [it["restarts"] for it in instances] == [0] * 4
    assert {it["state"] for it in instances} <= {"completed", "stopped"}


def test_duplicate_ids_get_one_update_with_their_sum(join):
    job = join('optimizers.default = { plugin = "adagrad", params = { lr = 0.1 } }')
    table = job.table("t", 1)
    table.push([7, 7, 9], [[1], [2], [4]])
    job.step()
    np.testing.assert_allclose(table.pull([7, 9]), [[-0.1], [-0.1]], atol=1e-7)


@pytest.mark.parametrize("gradients", [[], np.zeros((0, 3))])
def test_a_push_with_no_ids_changes_nothing_and_the_step_closes(job, gradients):
    table = job.table("t", 3)
    table.push([], gradients)
    job.step()
    assert (len(table), job.current_step, table.pull([]).shape) == (0, 1, (0, 3))


def one_value(job):
    bias = job.dense("bias", 1.0)
    bias.push(0.25)
    job.step()
    return bias.pull()


def test_four_servers_hold_one_value():
    (bias,) = run(one_value, SGD, servers=4)
    assert (bias.shape, bias) == ((), 0.75)


def count(job):
    table = job.table("t", 1)
    for _ in range(1000):
        table.push([5], [[-1]])
        job.step()
    job.finish()
    job.wait_for_step(2**63)
    return table.pull([5]).item()


def test_async_trainers_lose_no_update():
    assert run(count, SGD, ASYNC, servers=2, trainers=4) == [4000] * 4


@pytest.mark.parametrize("mode", ["", ASYNC])
def test_a_bad_gradient_is_refused_whole_and_the_job_goes_on(join, mode):
    job = join(SGD, mode)
    table, bias = job.table("users", 2), job.dense("bias", [0, 0])
    for bad in [np.nan, np.inf, 1e300]:
        with refused("table `users`", "for id 2"):
            table.push([1, 2], [[1, 1], [1, bad]])
        with refused("dense tensor `bias`"):
            bias.push([1, bad])
    with refused("table `users`", "shape (2, 2), got shape (4,)"):
        table.push([1, 2], [1, 1, 1, 1])
    with refused("dense tensor `bias`", "shape (2,), got shape (1, 2)"):
        bias.push([[1, 1]])
    table.push([3], [[1, 2]])
    job.step()
    assert table.pull([1, 2, 3]).tolist() == [[0, 0], [0, 0], [-1, -2]]
    assert (len(table), bias.pull().tolist()) == (1, [0, 0])
