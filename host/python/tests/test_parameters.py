"""Tables and dense tensors, from NumPy."""

import copy
import pickle
import tracemalloc

import numpy as np
from harness import ASYNC, NAME, SGD, refused, run, status

import sateen


def test_ids_and_gradients_can_come_in_any_reasonable_form(job):
    table = job.table("t", 2)
    wide = np.arange(24.0).reshape(3, 8)
    unaligned = np.frombuffer(b"\0" + np.arange(1, 4).tobytes(), np.int64, offset=1)
    forms = [[1, 2, 3], (1, 2, 3), range(1, 4), np.array([1, 0, 2, 0, 3])[::2], unaligned]
    forms += [np.array([1, 2, 3], kind) for kind in ["i1", "u2", "i4", ">i8", "u8", "O"]]
    gradients = [wide[:, ::4], np.asfortranarray(wide[:, ::4], "f4"), wide[:, ::4].tolist()]
    gradients += [wide[:, ::4].astype(kind) for kind in ["f2", ">f4", "i4"]]
    for ids in forms:
        for gradient in gradients:
            table.push(ids, gradient)
    job.step()
    for ids in forms:
        rows = table.pull(ids)
        assert rows.dtype == np.float32
        assert (rows == -len(forms) * len(gradients) * wide[:, ::4]).all()


def test_an_id_is_its_64_bits(job):
    table = job.table("t", 1)
    table.push([-1, 2**63, 0], [[1], [2], [3]])
    job.step()
    assert table.pull([2**64 - 1, -(2**63)]).tolist() == [[-1], [-2]]
    assert table.pull(np.array([-1], np.int8)).item() == -1
    assert table.pull(np.array([255], np.uint8)).item() == 0


def test_wrong_arguments_say_what_was_expected(job):
    table = job.table("t", 2)
    for ids, expected in [
        ([1.0], "integer type, got float64"),
        (np.array([True]), "integer type, got bool"),
        (["7"], "integer type"),
        ([[1]], "shape (n,), got shape (1, 1)"),
        (7, "shape (n,), got 7"),
        (None, "shape (n,), got None"),
        ([[1], [1, 2]], "as an array"),
        ([2**64], "to 18446744073709551615"),
    ]:
        with refused("table `t`", expected):
            table.pull(ids)
    for call, expected in [
        (lambda: table.push([1], [[1j, 1]]), "real numbers, got complex128"),
        (lambda: table.push([1], None), "real numbers"),
        (lambda: table.pull([1], out=np.zeros((1, 2))), "float32 array of shape (1, 2)"),
        (lambda: table.pull([1], out=np.zeros((1, 4), "f4")[:, ::2]), "contiguous"),
        (lambda: job.table("t", 3), "already a table of dim 2"),
        (lambda: job.table("u", -1), "`dim` to be from 1"),
        (lambda: job.table("u", 2.0), "`dim` to be an integer"),
        (lambda: job.table(7, 2), "`name` to be a string"),
        (lambda: job.table("\ud800", 2), "valid Unicode"),
        (lambda: job.table("u", 2, init="ones"), '"zeros", "normal" or "uniform"'),
        (lambda: job.table("u", 2, "defalt"), "no optimizer `defalt`"),
        (lambda: job.dense("d", []), "dense tensor `d`"),
        (lambda: job.pull([table]), "a dict from tables"),
        (lambda: job.report(auc="high"), "`auc` to be a number"),
        (lambda: job.wait_for_step(-1), "`step` to be from 0"),
        (lambda: sateen.connect("nothing"), "nothing"),
        (lambda: pickle.dumps(table), "cannot be pickled"),
    ]:
        with refused(expected):
            call()
    assert copy.deepcopy(table) is table


def test_connecting_needs_a_container_or_a_name():
    with refused("not a container"):
        sateen.connect()


def test_fitting_arrays_are_not_copied(job):
    table, ids = job.table("t", 16), np.arange(100_000)
    rows = np.ones((len(ids), 16), np.float32)
    tracemalloc.start()
    table.push(ids, rows)
    job.step()
    assert table.pull(ids, out=rows) is rows
    _, without_copies = tracemalloc.get_traced_memory()
    table.pull(ids)
    _, with_a_result = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert without_copies < ids.nbytes / 10 < rows.nbytes <= with_a_result < 1.1 * rows.nbytes
    assert (rows == -1).all()


def test_initial_rows_have_their_scale(job):
    normal = job.table("normal", 100, init="normal", scale=2).pull(range(100))
    uniform = job.table("uniform", 100, init="uniform", scale=3).pull(range(100))
    assert 1.9 < normal.std() < 2.1
    assert 2.9 < np.abs(uniform).max() <= 3


def test_a_reader_sees_the_model_and_cannot_change_it(job):
    job.table("t", 1).push([1], [[2]])
    job.dense("d", [[1, 2]])
    job.step()
    with sateen.connect(NAME) as reader:
        table = reader.table("t", 1)
        assert (reader.is_trainer, reader.current_step, table.pull([1]).item()) == (False, 1, -2)
        assert reader.dense("d", [[0, 0]]).pull().tolist() == [[1, 2]]
        for call in [reader.step, lambda: table.push([1], [[1]])]:
            with refused("only a trainer"):
                call()
        reader.report(**{"self": np.float32(0.5), "a b/c": 2})
    assert status()["metrics"] == {"self": 0.5, "a b/c": 2}
    with refused("closed", error=sateen.FailedError):
        table.pull([1])


def test_many_tables_are_pulled_at_once(job):
    tables = [job.table(f"t{number}", 1) for number in range(300)]
    for number, table in enumerate(tables):
        table.push([number], [[-number]])
    job.step()
    pulled = job.pull({table: [number, -1] for number, table in enumerate(tables)})
    assert [pulled[table].tolist() for table in tables] == [[[n], [0]] for n in range(300)]


def test_a_sync_prefetch_holds_exactly_the_step_in_which_it_began(job):
    table, ids = job.table("t", 16), np.arange(200_000)
    dense = job.dense("d", np.zeros(1_000_000))
    for step in range(5):
        table.push(ids[-10:], -np.ones((10, 16)))
        dense.push(-np.ones(dense.shape))
        rows, values = table.prefetch(ids), dense.prefetch()
        job.step()
        assert (rows.wait()[-10:] == step).all() and (values.wait() == step).all()
    assert (rows.wait()[-10:] == 4).all()


def test_an_async_prefetch_holds_the_earlier_pushes(join):
    table = join(SGD, ASYNC).table("t", 1)
    for count in range(1, 100):
        table.push([1], [[-1]])
        assert table.prefetch([1]).wait().item() == count


def warm(job):
    table = job.table("t", 40)
    ids = np.arange(150_000) * 7919
    table.warm_start(ids, np.broadcast_to(np.arange(len(ids))[:, None], (len(ids), 40)))
    table.push(ids[[3]], np.ones((1, 40)))
    job.step()
    return len(table), table.pull(ids[[0, 3, -1]])[:, -1].tolist()


def test_a_warm_start_has_fresh_slots_and_yields_to_a_checkpoint():
    adagrad = 'optimizers.default = { plugin = "adagrad", params = { lr = 0.5 } }'
    settings = adagrad, 'checkpoint.dir = "saved"'
    assert run(warm, *settings, servers=2, trainers=2) == [(150_000, [0, 2.5, 149_999])] * 2
    resumed = run(warm, *settings, servers=3, trainers=2, flags=["--resume", "saved"])
    np.testing.assert_allclose(resumed[0][1], [0, 2.5 - 0.5 / 2**0.5, 149_999], rtol=1e-6)


def test_a_bad_warm_start_stores_nothing(job):
    table = job.table("t", 1)
    with refused("table `t`", "id 2 has two rows"):
        table.warm_start([1, 2, 2], [[1], [1], [1]])
    with refused("table `t`", "NaN in the row for id 2"):
        table.warm_start([1, 2], [[1], [np.nan]])
    assert len(table) == 0
