"""Reading, assigning and deleting a table's rows, and dropping and saving from a program."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import ASYNC, NAME, SGD, command, refused, run
from safetensors.numpy import load_file

import sateen


def scanned(table):
    return {
        id: row for ids, rows in table.scan() for id, row in zip(ids, rows.tolist(), strict=True)
    }


@pytest.mark.parametrize("mode", ["", ASYNC])
def test_edits_hold_once_the_step_has_ended(join, mode):
    job = join(SGD, mode)
    table, bias = job.table("t", 2), job.dense("bias", [1, 2])
    assert scanned(table) == {}
    table.push([1, 2, -3], np.ones((3, 2)))
    table.assign([2, 2**62], [[5, 6], [7, 8]])
    table.delete([1, 99])
    bias.assign([3, 4])
    job.step()
    assert scanned(table) == {2: [5, 6], -3: [-1, -1], 2**62: [7, 8]}
    assert table.contains([1, 2, -3, 2]).tolist() == [False, True, True, True]
    assert (table.pull([1]).tolist(), bias.pull().tolist()) == ([[0, 0]], [3, 4])


def test_a_scan_comes_in_batches_beside_steps_and_scaling(job):
    table, count = job.table("t", 16), 200_000
    table.warm_start(np.arange(count), np.arange(count).repeat(16).reshape(-1, 16))
    seen = []
    for number, (ids, rows) in enumerate(table.scan()):
        assert (rows[:, 0] == ids).all() and rows.nbytes <= 2 << 20
        seen.append(ids)
        table.push([number], np.zeros((1, 16)))
        job.step()
        if number == 1:
            command("scale", NAME, "servers=3")
    assert len(seen) > 3 and np.array_equal(np.sort(np.concatenate(seen)), np.arange(count))


def test_a_saved_checkpoint_has_the_step_and_nothing_that_was_removed(job):
    for name in "ab":
        job.table(name, 1).assign([1, 2], [[1], [2]])
    job.step()
    tables = job.tables()
    assert {name: (it.dim, len(it)) for name, it in tables.items()} == {"a": (1, 2), "b": (1, 2)}
    tables["a"].delete([1])
    job.step()
    job.drop("b")
    with refused("table `b`", "dropped"):
        tables["b"].pull([1])
    path = job.save(Path("kept"))
    assert path.parent == Path("kept").absolute()
    assert json.loads(command("checkpoint", "inspect", str(path), "--json"))["step"] == 2
    command("checkpoint", "export", str(path), "export")
    export = {name: it.tolist() for name, it in load_file("export").items()}
    assert export == {"a.ids": [2], "a.weight": [[2]]}
    assert len(job.table("b", 7)) == 0


def test_wrong_calls_change_nothing(job):
    table = job.table("users", 2)
    with sateen.connect(NAME) as reader:
        for call, expected in [
            (lambda: table.assign([1], [[1]]), "shape (1, 2)"),
            (lambda: table.assign([1], [[1, np.nan]]), "NaN"),
            (lambda: table.assign([1, 1], np.ones((2, 2))), "two rows"),
            (lambda: table.delete([0.5]), "integer"),
            (lambda: job.drop("user"), "`users`"),
            (lambda: job.save(3), "a path"),
            (lambda: reader.tables()["users"].delete([1]), "only a trainer"),
            (lambda: reader.drop("users"), "only a trainer"),
        ]:
            with refused(expected):
                call()
    job.step()
    assert len(table) == 0


def test_an_edit_that_no_step_follows_is_pointed_out(job):
    job.table("t", 1).delete([1])
    with pytest.warns(match="call `job.step\\(\\)`"):
        job.close()


def assigns(job):
    table = job.table("t", 1)
    table.assign([1, 10 + job.instance], [[job.instance + 1]] * 2)
    job.step()
    return scanned(table)


def test_of_trainers_that_assign_a_row_the_first_wins():
    assert run(assigns, SGD, servers=2, trainers=2) == [{1: [1], 10: [1], 11: [2]}] * 2


def test_a_handle_of_a_dropped_table_never_reads_its_successor(job):
    job.table("t", 4).assign([1], [[1, 2, 3, 4]])
    job.step()
    with sateen.connect(NAME) as reader:
        old = reader.table("t", 4)
        job.drop("t")
        job.table("t", 4).assign([1], [[5, 6, 7, 8]])
        job.step()
        for call in [lambda: old.pull([1]), lambda: scanned(old), lambda: old.contains([1])]:
            with refused("table `t`", "dropped"):
                call()


def test_a_drop_is_saved_without_a_step_and_a_resumed_program_can_repeat_it(join):
    def renews(job):
        job.drop("gone")
        job.drop("t")
        return job.table("t", 1)

    def connected(*flags):
        return join(SGD, 'checkpoint.dir = "saved"', flags=flags)

    with connected() as job:
        job.table("gone", 3)
        job.table("t", 2).push([1], [[1, 1]])
        job.step()
    command("stop", NAME)
    with connected("--resume", "saved") as job:
        renews(job).warm_start([5], [[7]])
    command("stop", NAME)
    with connected("--resume", "saved") as job:
        assert scanned(renews(job)) == {5: [7]}
        job.drop("t")
        assert job.tables() == {}


def test_a_new_table_counts_no_update_of_the_one_that_had_its_name(join):
    job = join('optimizers.default = { plugin = "adam", params = { lr = 1 } }')
    job.table("t", 1).push([1], [[1]])
    job.drop("t")
    table = job.table("t", 1)
    job.step()
    table.push([1], [[1]])
    job.step()
    assert table.pull([1]).item() == pytest.approx(-1)
