"""A piece that is read ahead is finished only by the step that trains its last batch."""

import json
import os
import signal
from itertools import islice
from pathlib import Path

import pytest
import torch
from harness import SGD, group, refused, results, run, start, until
from torch.utils.data import DataLoader

from sateen.torch import EmbeddingBagCollection, PieceLoader

SIZE, PIECE, BATCH = 50, 8, 3
WAYS = ["workers", "lookahead", "both", "generator"]


def counter(job):
    return EmbeddingBagCollection(job, {"t": 1}, init="zeros")


def generated(job):
    for piece in job.pieces("train", SIZE, PIECE):
        yield from torch.tensor(piece).split(BATCH)


def batches(job, tables, way):
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    options = workers if way in ("workers", "both") else {}
    loader = PieceLoader(job, range(SIZE), BATCH, piece=PIECE, **options)
    source = generated(job) if way == "generator" else loader
    return source if way == "workers" else tables.lookahead(source, lambda ids: {"t": ids})


def count(tables, ids):
    (-tables({"t": ids}).values()).sum().backward()


def counts(tables):
    return tables["t"].table.pull(range(SIZE)).ravel().tolist()


def finished(job):
    """The records of the pieces that a checkpoint would not hand out again."""
    _, manifest = (job.save() / "manifest").read_text().split("\n", 1)
    cursor = json.loads(manifest)["pieces"]["train"]
    pieces = set(range(cursor["next"])) - set(cursor["again"])
    return {it for it in range(SIZE) if it // PIECE in pieces}


def checks_each_step(job, argument):
    (way, every), tables, trained, open_ = argument, counter(job), set(), []
    for number, ids in enumerate(batches(job, tables, way)):
        whole = {it for it in trained if min(it // PIECE * PIECE + PIECE, SIZE) - 1 in trained}
        assert finished(job) == whole or (open_ and finished(job) <= whole)
        count(tables, ids)
        open_ += ids.tolist()
        if number % every == every - 1 or SIZE - 1 in ids:
            job.step()
            trained, open_ = trained | set(open_), []
    return finished(job), counts(tables)


@pytest.mark.parametrize(
    ("way", "every"), [*((it, 1) for it in WAYS), ("both", 2), ("generator", 2)]
)
def test_a_piece_is_finished_just_when_its_last_batch_is_trained(way, every):
    assert run(checks_each_step, SGD, argument=(way, every)) == [(set(range(SIZE)), [1] * SIZE)]


def dies(job, way):
    tables = counter(job)
    for ids in batches(job, tables, way):
        # This is a piece's last batch, so the next piece is taken already.
        if ids[-1] % PIECE == PIECE - 1 and job.current_step > 3 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        count(tables, ids)
        job.step()
    return counts(tables)


@pytest.mark.parametrize("way", ["both", "generator"])
def test_a_trainer_that_dies_loses_no_record(way):
    start(SGD, group("workers", dies).replace("max_restarts = 0", "max_restarts = 1"), argument=way)
    assert results() == [[1] * 8 + [2] * 6 + [1] * 36]


def takes_over(job, way):
    tables, seen = counter(job), []
    if job.instance == 1:
        next(job.pieces("train", SIZE, PIECE))
        Path("taken").touch()
        while not Path("last").exists():
            job.step()
        return None
    until("the first piece to be taken", Path("taken").exists)
    for ids in batches(job, tables, way):
        seen += ids.tolist()
        count(tables, ids)
        if SIZE - 1 in ids:
            Path("last").touch()
        job.step()
    return seen


@pytest.mark.parametrize("way", ["workers", "both"])
def test_a_loader_that_has_run_dry_takes_the_piece_that_another_trainer_leaves(way):
    seen, _ = run(takes_over, SGD, trainers=2, argument=way)
    assert seen == [*range(PIECE, SIZE), *range(PIECE)]


def test_after_a_break_no_batch_that_was_read_ahead_is_lost(job):
    tables = counter(job)
    pieces = job.pieces("train", SIZE, PIECE)
    for ids in tables.lookahead(map(torch.tensor, pieces), lambda ids: {"t": ids}):
        if ids[0] == 16:
            break
    assert [it.start for it in pieces] == [16, 24, 32, 40, 48]


def test_each_loop_makes_further_passes_and_shuffles_within_pieces(job):
    loader = PieceLoader(job, range(10), 4, piece=6, epochs=2, shuffle=True)
    seen = [(loader.epoch, ids.tolist()) for _ in range(2) for ids in loader]
    assert [(epoch, len(ids)) for epoch, ids in seen] == [
        (e, n) for e in range(4) for n in (4, 2, 4)
    ]
    orders = [sum((ids for own, ids in seen if own == epoch), []) for epoch in range(4)]
    assert all(sorted(it[:6]) + sorted(it[6:]) == list(range(10)) for it in orders)
    assert len(set(map(tuple, orders))) == 4


def hands_pieces_to_workers(job):
    loader = DataLoader(range(9), batch_sampler=map(list, job.pieces("p", 9, 3)), num_workers=1)
    with refused("pieces `p`", "PieceLoader"):
        next(iter(loader))
    with refused("leave out `drop_last`"):
        PieceLoader(job, range(9), drop_last=True)
    with refused("a dataset with a length"):
        PieceLoader(job, iter(range(9)))
    return len(list(DataLoader(range(9), batch_sampler=map(list, job.pieces("p", 9, 3)))))


def test_a_plain_loader_with_workers_is_refused_before_it_takes_a_piece():
    assert run(hands_pieces_to_workers, SGD) == [3]


def ahead(tables, source):
    return [it for ids in tables.lookahead(source, lambda ids: {"t": ids}) for it in ids.tolist()]


def stops_early(job, workers):
    tables = counter(job)
    loader = PieceLoader(job, range(12), 2, piece=4, num_workers=workers)
    seen = [ahead(tables, islice(loader, 3))]
    seen.append(ahead(tables, (it for it, _ in zip(loader, range(1), strict=False))))
    return [*seen, ahead(tables, loader)]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterator_that_stops_early_leaves_its_pieces_unfinished(workers):
    expected = [[*range(6)], [4, 5], [*range(6, 12)]]
    assert run(stops_early, SGD, argument=workers) == [expected]


def test_epochs_are_whole_whether_they_are_inside_or_around_lookahead(job):
    tables, loader, once = counter(job), PieceLoader(job, range(12), 2, piece=4), [*range(12)]
    assert [ahead(tables, (it for it in loader)) for _ in range(3)] == [once] * 3
    assert ahead(tables, (it for _ in range(3) for it in loader)) == once * 3
    raised = (it for epoch in range(3) for it in job.pieces("raised", 12, 4, epoch + 1))
    assert ahead(tables, map(torch.tensor, raised)) == once * 3
    named = (it for epoch in range(3) for it in job.pieces(f"epoch {epoch}", 12, 4))
    assert ahead(tables, map(torch.tensor, named)) == once * 3
    assert [list(job.pieces(it, 12, 4)) for it in ("raised", "epoch 0", "epoch 2")] == [[]] * 3


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_loops_that_are_shorter_than_a_piece_move_on(job, looks_ahead):
    tables, seen = counter(job), []
    for _ in range(3):
        loader = PieceLoader(job, range(100), piece=50)
        batches = tables.lookahead(loader, lambda ids: {"t": ids}) if looks_ahead else loader
        seen.append([it.item() for it in islice(batches, 3)])
    assert seen == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]


def test_a_new_loader_makes_the_next_pass_and_its_epoch_is_that_of_the_batch(job):
    tables, seen = counter(job), []
    for _ in range(2):
        loader = PieceLoader(job, range(5), 2, piece=3, epochs=2)
        batches = tables.lookahead(loader, lambda ids: {"t": ids})
        seen += [loader.epoch for _ in batches]
    seen += [loader.epoch for _ in batches]
    assert seen == sorted([*range(6)] * 3) and len(batches) == 6


def comes_late(job):
    """Instance 1 begins as after a restart, when the other is within the second pass."""
    loader, seen = PieceLoader(job, range(4), piece=1), []
    if job.instance == 1:
        until("the second pass", Path("second").exists)
    for epoch in range(2):
        for ids in loader:
            seen.append((loader.epoch, ids.item()))
            if job.instance == 1:
                Path("joined").touch()
            elif epoch == 1:
                Path("second").touch()
                until("the other to train", Path("joined").exists)
    return seen


def test_a_trainer_that_comes_late_joins_the_pass_that_the_others_are_in():
    first, late = run(comes_late, SGD, trainers=2)
    assert late[0] == (1, 1) and sorted(first + late) == [(e, n) for e in (0, 1) for n in range(4)]
