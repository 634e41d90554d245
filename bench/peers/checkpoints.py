"""The time and the memory of a save and a restore."""

import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import disk
import figures
import jobs
import sateen
import training
import workloads as w

ROWS, ROUNDS = 10_000_000, 3


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak: int


@dataclass(frozen=True)
class Sample:
    """What a restored table must agree with."""

    rows: int
    ids: w.Ints
    values: w.Floats

    @classmethod
    def of(cls, table: sateen.Table, rows: int) -> "Sample":
        ids = np.concatenate([training.batches(workload, rows)[0] for workload in w.SPARSE])
        return cls(rows, ids, table.pull(ids))

    def check(self, table: sateen.Table) -> None:
        training.check_rows(table, self.rows)
        np.testing.assert_array_equal(table.pull(self.ids), self.values)


def save(running: jobs.Running, folder: Path) -> Cost:
    server = running.server()
    server.reset_peak()
    start = time.perf_counter()
    running.command("checkpoint", "save", jobs.NAME, folder)
    return Cost(time.perf_counter() - start, server.peak())


def launch(sample: Sample, resume: Path | None, *settings: str) -> Cost:
    """From `sateen run` until a pull from every shard is answered."""
    start = time.perf_counter()
    with jobs.start(*settings, resume=resume) as running, running.connect() as job:
        table = training.table(job)
        table.pull(sample.ids)
        cost = Cost(time.perf_counter() - start, running.server().peak())
        if resume:
            sample.check(table)
        return cost


def compare(name: str, plain: list[float], costs: list[Cost], before: int, less: float = 0) -> None:
    record = partial(figures.record, f"Checkpoints of {figures.count(ROWS)} rows")
    seconds = statistics.median(cost.seconds for cost in costs) - less
    record(name, seconds, "s")
    record(f"{name}: plain I/O of as many bytes", statistics.median(plain), "s")
    record(f"{name}: speed over plain", statistics.median(plain) / seconds)
    peak = max(cost.peak for cost in costs)
    record(f"{name}: peak memory over that before the save", peak / before)


def run(parent: Path) -> None:
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        folder = Path(scratch, "saved").resolve()
        with jobs.start() as running, running.connect() as job:
            table = training.table(job)
            training.fill(job, table, ROWS)
            sample, before = Sample.of(table, ROWS), running.server().resident()
            plain, costs = [], []
            for _ in range(ROUNDS):
                shutil.rmtree(folder, ignore_errors=True)
                costs.append(save(running, folder))
                plain.append(disk.write(Path(scratch, "plain"), disk.size(folder)))
            compare("Save", plain, costs, before)

        empty = statistics.median(launch(sample, None).seconds for _ in range(ROUNDS))
        for cache, prepare in (("cold", disk.evict), ("warm", disk.read)):
            plain, costs = [], []
            for _ in range(ROUNDS):
                prepare(folder)
                plain.append(disk.read(folder))
                prepare(folder)
                costs.append(launch(sample, folder))
            compare(f"Restore, {cache}", plain, costs, before, less=empty)
