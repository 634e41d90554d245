"""Pieces, and trainers that come and go."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ASYNC, NAME, SGD, command, group, refused, results, run, start, status, until
from test_waiting import interrupt
from torch import nn

import sateen
from sateen.torch import Optimizer


def test_pieces_are_ranges_that_cover_each_epoch(job):
    pieces = job.pieces("train", size=5, piece=np.int64(2), epochs=2)
    seen = [(pieces.epoch, piece) for piece in pieces]
    assert seen == [(it, piece) for it in [0, 1] for piece in [range(2), range(2, 4), range(4, 5)]]
    assert (list(pieces), list(job.pieces("none", 0, 1)), job.is_leaving) == ([], [], False)


def test_wrong_pieces_are_refused_and_the_job_goes_on(job):
    for arguments, expected in [
        ((1, 5, 2), "`name` to be a string"),
        (("", 5, 2), "need a name"),
        (("p", 1e5, 2), "`size` to be an integer, got 100000.0"),
        (("p", -1, 2), "`size` to be from 0"),
        (("p", 5, 0), "`piece` to be from 1"),
        (("p", 5, 2, None), "`epochs` to be an integer"),
        (("p", 2**63, 1, 2), "fewer than 2^64"),
    ]:
        with refused(expected):
            job.pieces(*arguments)
    pieces = job.pieces("p", 3, 2)
    assert next(pieces) == range(2)
    with refused("pieces `p`", "size=3 and piece=2"):
        next(job.pieces("p", 4, 2))
    with sateen.connect(NAME) as reader, refused("only a trainer"):
        reader.pieces("p", 3, 2)
    assert list(pieces) == [range(2, 3)]


def test_after_a_break_the_next_loop_begins_with_the_same_piece(job):
    for piece in job.pieces("p", 3, 1):
        if piece.start == 1:
            break
    assert list(job.pieces("p", 3, 1)) == [range(1, 2), range(2, 3)]


def breaks(job):
    if job.instance == 1:
        until("the first piece to be taken", lambda: job.store.get("/taken"))
        return sorted(piece.start for piece in job.pieces("p", 3, 1))
    for piece in job.pieces("p", 3, 1):
        job.store.create("/taken")
        return piece.start


def test_the_piece_of_a_trainer_that_breaks_off_and_exits_goes_to_another():
    assert run(breaks, SGD, trainers=2) == [0, [0, 1, 2]]


def waits_for_a_piece(job, how):
    pieces = job.pieces("p", 1, 1)
    if job.instance == 1:
        next(pieces)
        job.store.create("/taken")
        return until("the interruption", lambda: job.store.get("/go")) and None
    until("the piece to be taken", lambda: job.store.get("/taken"))
    interrupt(lambda: next(pieces))
    job.store.create("/go")
    return list(pieces if how == "the same loop" else job.pieces("p", 1, 1))


@pytest.mark.parametrize("how", ["the same loop", "a new loop"])
def test_ctrl_c_interrupts_the_wait_for_a_piece_and_none_is_lost(how):
    assert run(waits_for_a_piece, SGD, trainers=2, argument=how) == [[range(1)], None]


def exits_on_a_signal(job):
    pieces = job.pieces("p", 1, 1)
    if job.instance == 0:
        next(pieces)
        job.store.create("/taken")
        # It closes once the other is waiting.
        job.step()
        os.kill(status()["groups"]["workers"]["instances"][1]["pid"], signal.SIGTERM)
        until(
            "its exit", lambda: status()["groups"]["workers"]["instances"][1]["state"] != "running"
        )
        return list(pieces)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    until("the piece to be taken", lambda: job.store.get("/taken"))
    return next(pieces)


def test_a_signal_handler_can_exit_while_a_piece_is_awaited():
    start(SGD, group("workers", exits_on_a_signal, 2))
    assert results() == [[]]


def mirrors(job):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = Optimizer(job, model)
    for _ in job.pieces("p", 1, 1):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
    return model.weight.item(), job.current_step


def test_a_module_has_the_values_that_others_trained_while_it_waited():
    assert run(mirrors, SGD, trainers=2) == [(-3, 3)] * 2


def accumulates(job):
    """Two pieces go into each step, and the first launch dies with the third's gradient."""
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = Optimizer(job, embedding)
    for number, piece in enumerate(job.pieces("p", 6, 1), 1):
        if piece.start == 3 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        embedding(torch.tensor(piece)).sum().backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return embedding(torch.arange(6)).ravel().tolist()


def test_a_piece_whose_gradient_is_still_accumulated_comes_again_after_a_death():
    start(SGD, group("workers", accumulates).replace("max_restarts = 0", "max_restarts = 1"))
    assert results() == [[-1] * 6] and Path("died").exists()


def accumulates_and_leaves(job, how):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    optimizer = Optimizer(job, embedding)
    if job.instance == 0:
        until("the other to leave", Path("left").exists)
    loader = sateen.torch.PieceLoader(job, range(1000), piece=1)
    for piece in job.pieces("p", 1000, 1) if how == "pieces" else loader:
        embedding(torch.as_tensor(piece)).sum().backward()
        if job.instance == 0:
            optimizer.step()
            optimizer.zero_grad()
        elif piece[0] >= 2:
            Path("holding").touch()
            until("the scaling", lambda: status()["groups"]["workers"]["expected"] == 1)
            # Only asking for a piece tells whether the servers know of it yet.
            time.sleep(0.1)
    if job.is_leaving:
        return Path("left").touch()
    return set(embedding(torch.arange(1000)).ravel().tolist())


@pytest.mark.parametrize("how", ["pieces", "loader"])
def test_a_trainer_that_is_scaled_away_hands_on_the_pieces_that_it_has_accumulated(how):
    workers = group("workers", accumulates_and_leaves, 2)
    start(SGD, ASYNC, workers, 'stop_grace = "4m"', argument=how)
    until("its pieces", Path("holding").exists)
    command("scale", NAME, "workers=1")
    assert results() == [{-1}, None]


def test_a_break_while_gradients_accumulate_repeats_only_its_own_piece(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    for piece in job.pieces("p", 4, 1):
        if piece.start == 2:
            break
        embedding(torch.tensor(piece)).sum().backward()
    assert list(job.pieces("p", 4, 1)) == [range(2, 3), range(3, 4)]


def test_a_loop_that_takes_no_step_gets_more_pieces_than_a_trainer_can_hold(job):
    embedding = sateen.torch.Embedding(job, "t", 1, init="zeros")
    for piece in job.pieces("p", 4200, 1):
        embedding(torch.tensor(piece)).sum().backward()
        embedding.zero_grad()
    assert piece.stop == 4200


def counts(job):
    table, pieces = job.table("t", 1), job.pieces("p", size=1000, piece=64, epochs=3)
    for piece in pieces:
        Path(f"working-{job.instance}").touch()
        # A piece lasts until the test has scaled in.
        until("the scaling", lambda: status()["groups"]["workers"]["expected"] == 1)
        table.push(np.array(piece) + 1000 * pieces.epoch, -np.ones((len(piece), 1)))
        job.step()
        if job.instance == 0:
            until("the others to leave", Path("left").exists)
    return "left" if job.is_leaving else set(table.pull(np.arange(3000)).ravel().tolist())


def test_trainers_scaled_2_4_1_with_one_killed_count_each_record_once():
    start(SGD, ASYNC, group("workers", counts, 2), "may_fail = true", 'stop_grace = "4m"')
    command("scale", NAME, "workers=4")
    until("each to have a piece", lambda: len(list(Path().glob("working-*"))) == 4)
    os.kill(status()["groups"]["workers"]["instances"][3]["pid"], signal.SIGKILL)
    command("scale", NAME, "workers=1")
    Path("left").touch()
    assert results() == [{1}, "left", "left"]
