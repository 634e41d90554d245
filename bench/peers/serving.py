"""A follower: how fresh it is, what it costs a server, and its lookups beside those of Redis.

The job is the sparse Zipf workload in sync mode, on one server, at 100 steps a second.
"""

import itertools
import multiprocessing
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import redis

import figures
import jobs
import sateen
import training
import words
import workloads as w

PERIOD_S, TURN_STEPS, ROUNDS, LOOKUP_IDS = 0.01, 300, 9, 1024


def follow(home: Path, orders: Connection) -> None:
    """For each step that it is sent, it notes when it has shown each step up to that one."""
    os.environ["SATEEN_HOME"] = str(home)
    model = sateen.follow(jobs.NAME)
    while True:
        model.refresh()
        orders.send(step := model.step)
        last, shown = orders.recv(), []
        while step < last:
            reached = model.wait_for_step(step + 1)
            shown += [time.monotonic()] * (reached - step)
            step = reached
        orders.send(shown)
        orders.recv()


@contextmanager
def follower(running: jobs.Running) -> Iterator[tuple[int, Connection]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=follow, args=(running.home, theirs))
    process.start()
    try:
        assert process.pid
        yield process.pid, ours
    finally:
        process.kill()


def paced(step: w.Step, server: jobs.Server, steps: int) -> tuple[float, list[float]]:
    """The server's seconds on a processor for each step, and the time at which each step ended."""

    def spent() -> float:
        return sum(seconds for _, seconds in server.threads().values())

    before, start, ends = spent(), time.monotonic(), []
    for number in range(steps):
        time.sleep(max(start + number * PERIOD_S - time.monotonic(), 0))
        step()
        ends.append(time.monotonic())
    return (spent() - before) / steps, ends


def freshness(transport: str) -> None:
    record = partial(figures.record, f"A follower, with the transport {transport}")
    with jobs.start(mode="sync", transport=transport) as running, running.connect() as job:
        table, server = training.table(job), running.server()
        training.fill(job, table, w.ROWS)
        step = training.step(job, table, w.spread(w.batches("sparse-zipf")))
        rounds, delays = [], []
        for _ in range(ROUNDS):
            with follower(running) as (pid, orders):
                orders.send(orders.recv() + TURN_STEPS)
                followed, ends = paced(step, server, TURN_STEPS)
                delays += [shown - end for shown, end in zip(orders.recv(), ends, strict=True)]
                os.kill(pid, signal.SIGSTOP)
                paused, _ = paced(step, server, TURN_STEPS)
            # These steps fill the journal, after which the server has forgotten the follower.
            for _ in range(2 * TURN_STEPS):
                step()
            rounds.append((paced(step, server, TURN_STEPS)[0], followed, paused))
    record("From a step's end to its showing, median", statistics.median(delays) * 1e3, "ms")
    record("The same, 99th percentile", float(np.percentile(delays, 99)) * 1e3, "ms")
    record("The server's time for a step", statistics.median(it[0] for it in rounds) * 1e6, "µs")
    for place, name in [(1, "With a follower"), (2, "With one that was just paused")]:
        more = sorted(100 * (it[place] / it[0] - 1) for it in rounds)
        record(name, statistics.median(more), f"% more ({more[0]:.1f} to {more[-1]:.1f})")


@contextmanager
def redis_with(table: sateen.ModelTable) -> Iterator[redis.Redis]:
    port = w.free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            w.wait_for(port)
            client = redis.Redis("127.0.0.1", port)
            for ids, rows in table.scan():
                client.mset(dict(zip(ids.tolist(), map(bytes, rows), strict=True)))
            yield client
        finally:
            server.kill()


def size(home: Path, dtype: str) -> float:
    """The bytes for a row, in a process that has done nothing else."""
    os.environ["SATEEN_HOME"] = str(home)
    before = w.rss(os.getpid())
    with sateen.follow(jobs.NAME, dtype=dtype) as model:  # type: ignore[arg-type]
        return (w.rss(os.getpid()) - before) / len(model.table("sparse"))


def lookups() -> None:
    record = partial(figures.record, f"Lookups of {LOOKUP_IDS:,} ids from Python")
    with jobs.start(mode="sync", transport="auto") as running, running.connect() as job:
        training.fill(job, training.table(job), w.ROWS)
        for dtype in ["float32", "float16", "int8"]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                record(f"Memory in {dtype}", pool.apply(size, (running.home, dtype)), "bytes a row")
        os.environ["SATEEN_HOME"] = str(running.home)
        with sateen.follow(jobs.NAME) as model, redis_with(model.table("sparse")) as client:
            for workload in w.SPARSE:
                ours, theirs = rates(model.table("sparse"), client, workload)
                record(f"A follower, {workload}", ours, "a second")
                record(f"Redis's MGET, {workload}", theirs, "a second")
                record(f"The follower over Redis, {workload}", ours / theirs)


def rates(table: sateen.ModelTable, client: redis.Redis, workload: str) -> tuple[float, float]:
    """Redis gets its keys as ready bytes, and its answers are not joined into an array."""
    batches = w.spread(w.batches(workload)).reshape(-1, LOOKUP_IDS)
    keys = [[b"%d" % it for it in ids] for ids in batches.tolist()]
    if b"".join(client.mget(keys[0])) != table.pull(batches[0]).tobytes():
        raise AssertionError("Redis has other rows")
    arrays, lists = itertools.cycle(batches), itertools.cycle(keys)
    steps: dict[str, w.Step] = {
        "ours": lambda: table.pull(next(arrays)),
        "theirs": lambda: client.mget(next(lists)),
    }
    found = training.take_turns(steps)
    return found["ours"], found["theirs"]


if __name__ == "__main__":
    parts = {it: partial(freshness, it) for it in jobs.TRANSPORTS} | {"lookups": lookups}
    words.run(parts, words.parse(words.parser(__doc__), parts=parts).parts)
